# The paper splits bags at random, so one person may be in both training and test.
include: [../../congress.yaml, roberta.yaml, rl-mil.yaml]
data:
  init_args:
    split_by: bag
