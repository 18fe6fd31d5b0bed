# The default model's ridges alone: no network, so no epochs and no selection.
model:
  class_path: lightning_mil.tasks.ReinforcedMIL
  init_args: {members: 0}
