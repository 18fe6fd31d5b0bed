"""Which texts drove a prediction, tests of that, and the report."""
