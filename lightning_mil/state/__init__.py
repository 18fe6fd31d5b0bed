"""The database that holds a queue's posts and the log of verdicts."""
