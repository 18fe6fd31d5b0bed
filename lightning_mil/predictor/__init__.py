"""Using a trained model. Predicting imports no Lightning, no plots and no database."""
