"""Text to features: encoders, the cache, sentences and words."""
