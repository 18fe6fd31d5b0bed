# Toxic-10, with the encoder fine-tuned on the selected comments. Give --data.path.
include: [toxic10.yaml, methods/rl-finetune.yaml]
# Ten witnesses are easy to find, so half the work is enough.
model:
  init_args:
    max_length: 48
    frozen_layers: -2
