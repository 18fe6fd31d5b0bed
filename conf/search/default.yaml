# A small search for the default model.
model.bag_size: [5, 10, 20, 50]
model.learning_rate: {low: 3.0e-4, high: 1.0e-2, log: true}
model.feature_dropout: {low: 0.0, high: 0.5}
model.bottleneck: [0, 64, 256]
