"""The statistics of a study: findings, themes and learning curves."""
