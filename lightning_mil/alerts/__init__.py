"""Alerts on a stream of texts: a running score, and when to stop reading."""
