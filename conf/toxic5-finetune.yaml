# Toxic-5, with the encoder fine-tuned on the selected comments. Give --data.path.
include: [toxic5.yaml, methods/rl-finetune.yaml]
