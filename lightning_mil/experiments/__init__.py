"""Whole runs: one fit, a comparison, a search."""
