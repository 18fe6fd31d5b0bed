# Appendix A.4 of RL-MIL, for mean, max and attention pooling. Use it with methods/mil.
data.batch_size: [8, 16, 32, 64]
model.epochs: {low: 50, high: 400}
model.hidden_size: [32, 64, 128, 256, 512]
model.learning_rate: {low: 1.0e-4, high: 1.0e-2, log: true}
