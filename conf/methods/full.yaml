# MIL on the whole super-bag.
model:
  class_path: lightning_mil.tasks.SupervisedMIL
  init_args:
    selection: all
