"""Models that give a text its features, and the cache of those."""
