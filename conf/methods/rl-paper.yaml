# Algorithm 1 of RL-MIL, as published.
model:
  class_path: lightning_mil.tasks.PaperRLMIL
