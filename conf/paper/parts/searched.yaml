# What the two searches of docs/tuning.md found for Toxic-5, with MiniLM and a draw of bags of their own.
include: methods/rl-paper
data:
  init_args:
    batch_size: 16
model:
  init_args:
    hidden_size: 64
    learning_rate: 0.00048
    policy_learning_rate: 0.0065
    epsilon: 0.75
    beta: 0.68
    patience: 10
