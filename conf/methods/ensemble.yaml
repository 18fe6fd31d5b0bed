# The paper's Ensemble-MIL: a new random selection in each batch.
model:
  class_path: lightning_mil.tasks.SupervisedMIL
  init_args:
    selection: random
    scheduler: exponential
    patience: 100
