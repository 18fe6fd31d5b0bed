"""The statistics of a study: measures, findings, estimates and learning curves."""
