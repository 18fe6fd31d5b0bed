include: parts/mfq.yaml
data:
  init_args:
    label: Authority
