"""Words and runs of characters, and their TF-IDF."""
