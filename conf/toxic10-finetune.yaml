# Toxic-10, with the encoder fine-tuned on the selected comments. Give --data.path.
include: [toxic10.yaml, methods/rl-finetune.yaml]
model:
  init_args:
    max_length: 64
