# All five moral foundations in one model, as numbers. Give --data.path.
include: mfq
data:
  init_args:
    label: [Care, Fairness, Loyalty, Authority, Purity]
    target: regression
