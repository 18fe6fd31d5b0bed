# A policy selects, and the encoder is fine-tuned on its selection.
model:
  class_path: lightning_mil.tasks.FineTunedMIL
