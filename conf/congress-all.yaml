# Party, gender and age group in one model. Give --data.path and --data.ages.
include: congress
data:
  init_args:
    label: [party, gender, age]
