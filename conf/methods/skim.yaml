# A policy selects by static features, and only its choices go through the transformer.
include: methods/static
model:
  class_path: lightning_mil.tasks.ReinforcedMIL
  init_args:
    bag_size: 10
blend: [words, characters, features, reader, calibration]
