# The paper's features.
data:
  init_args:
    encoder: FacebookAI/roberta-base
    layers: last
    token_pooling: last
    max_length: 512
