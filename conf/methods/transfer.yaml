# The multi-instance transfer of Kotzias et al.
model:
  class_path: lightning_mil.tasks.InstanceTransfer
