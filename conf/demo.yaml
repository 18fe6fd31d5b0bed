# Modern sentences hidden among 19th-century ones, from the State of the Union messages.
data:
  class_path: lightning_mil.data.StateOfTheUnionDataModule
model:
  init_args:
    bag_size: 4
