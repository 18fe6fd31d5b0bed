"""Asking a reviewer: ``suggest``, ``review`` and its app."""
