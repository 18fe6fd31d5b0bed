# The poster's system: a document ConvNet, then transfer on its sentence embeddings.
# Give --data.path.
include: methods/transfer.yaml
data:
  class_path: lightning_mil.data.IMDbDataModule
model:
  init_args:
    epochs: 10
    patience: 2
convnet:
  class_path: lightning_mil.tasks.DocumentConvNet
