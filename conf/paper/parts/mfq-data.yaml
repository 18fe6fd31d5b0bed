data:
  class_path: lightning_mil.data.MFQDataModule
