# Appendix A.4 of RL-MIL, for RepSet. Use it with methods/mil.
data.batch_size: [8, 16]
model.epochs: {low: 100, high: 1000}
model.learning_rate: {low: 1.0e-4, high: 1.0e-2, log: true}
model.pooling: [RepSet]
model.pooling.n_sets: {low: 3, high: 20}
model.pooling.n_elements: {low: 3, high: 20}
