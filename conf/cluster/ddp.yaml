# Several processes in mixed precision. Add --trainer.devices and --trainer.num_nodes.
trainer:
  strategy: ddp
  precision: bf16-mixed
