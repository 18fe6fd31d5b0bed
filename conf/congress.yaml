# Congressional speeches. Give --data.path, --data.label (party, gender or age) and, for age,
# --data.ages. For a quicker look, --data.max_length 64 embeds only each speech's opening.
data:
  class_path: lightning_mil.data.CongressDataModule
