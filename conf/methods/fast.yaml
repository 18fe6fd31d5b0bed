# For a first look: the default model on the lower half of the encoder, in about half the time.
data:
  init_args:
    layers: lower
