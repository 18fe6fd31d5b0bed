# Toxic-10: as Toxic-5, with 10 toxic comments. Give --data.path.
include: toxic5.yaml
data:
  init_args:
    witnesses: 10
