# The poster's system: a document ConvNet, then transfer on its sentence embeddings.
# Give --data.path.
include: methods/transfer.yaml
data:
  class_path: lightning_mil.data.IMDbDataModule
convnet:
  class_path: lightning_mil.tasks.DocumentConvNet
