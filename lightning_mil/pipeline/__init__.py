"""One model from start to end: its config, stages, blend, folder and scores."""
