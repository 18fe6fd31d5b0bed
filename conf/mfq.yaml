# Moral foundations, for people with about 10 texts each. Give --data.path and --data.label.
data:
  class_path: lightning_mil.data.MFQDataModule
  init_args:
    min_texts: 1
model:
  init_args:
    bag_size: 5
