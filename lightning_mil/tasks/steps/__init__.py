"""The training steps that tasks share."""
