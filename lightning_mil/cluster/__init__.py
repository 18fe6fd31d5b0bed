"""Processes: Trainers under each launcher, workers, ranks and signals."""
