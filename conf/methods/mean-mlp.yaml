# The paper's Non-MIL baseline: a network on the mean of all features.
model:
  class_path: lightning_mil.tasks.MeanMLP
