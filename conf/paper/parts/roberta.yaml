# The paper's features.
data:
  init_args:
    encoder: FacebookAI/roberta-base
    token_pooling: last
    max_length: 512
