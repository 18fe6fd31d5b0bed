"""Learning from a description and from verdicts on single texts, and choosing texts to judge."""
