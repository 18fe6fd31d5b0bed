# REINFORCE with a reward for each bag, without linear evidence.
model:
  class_path: lightning_mil.tasks.ReinforcedMIL
blend: [calibration]
