"""A language model as one more reviewer."""
