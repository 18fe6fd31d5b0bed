# The default model on static features. No text goes through the transformer.
data:
  init_args:
    static: true
