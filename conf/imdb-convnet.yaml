# The poster's system: a document ConvNet, then transfer on its sentence embeddings.
# Give --data.path.
include: methods/transfer.yaml
data:
  class_path: lightning_mil.data.IMDbDataModule
model:
  init_args:
    alpha: 0.02
    epochs: 6
    patience: 2
convnet:
  class_path: lightning_mil.tasks.DocumentConvNet
  init_args:
    n_maps: 64
    word_window: 3
    k: 1
    learning_rate: 0.004
    epsilon: 1.0e-4
    decay: 0.7
    rescale_words: false
    patience: 3
