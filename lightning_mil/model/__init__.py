"""The model in plain torch: a network and a blend for each target."""
