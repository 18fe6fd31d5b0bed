# Appendix A.5 of RL-MIL. Use it with the classifier's best.yaml and methods/rl-paper.
model.policy_learning_rate: {low: 1.0e-5, high: 1.0e-2, log: true}
model.epsilon: {low: 0.0, high: 1.0}
model.beta: {low: 0.0, high: 1.0}
