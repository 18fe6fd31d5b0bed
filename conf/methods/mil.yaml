# The paper's MIL: one random selection, kept for good.
model:
  class_path: lightning_mil.tasks.SupervisedMIL
  init_args:
    selection: fixed
