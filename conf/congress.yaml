# Congressional speeches. Give --data.path, --data.label (party, gender or age) and, for age,
# --data.ages. The encoder reads the opening of each speech; the words model reads all of it.
data:
  class_path: lightning_mil.data.CongressDataModule
  init_args:
    max_length: 64
