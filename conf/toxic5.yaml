# Toxic-5: bags of 50 comments, half of which hide 5 toxic ones. The default model selects 20.
# Give --data.path. Naming a group is no evidence here, unless --model.neutral_terms is [].
data:
  class_path: lightning_mil.data.ToxicDataModule
  init_args:
    witnesses: 5
    max_length: 96
