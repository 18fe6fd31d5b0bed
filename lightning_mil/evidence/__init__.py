"""Which texts drove a prediction, and tests of that."""
