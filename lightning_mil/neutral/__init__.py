"""Words that a model must not take as evidence."""
