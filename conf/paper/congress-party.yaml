include: parts/congress.yaml
data:
  init_args:
    label: party
