# Sentence sentiment from review labels, on transformer features. Give --data.path.
include: methods/transfer.yaml
data:
  class_path: lightning_mil.data.IMDbDataModule
  init_args:
    encoder: intfloat/e5-small-v2
    max_length: 64
    train_reviews: 5000
    test_reviews: 2000
