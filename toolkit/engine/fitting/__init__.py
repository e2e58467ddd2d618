"""Training, scoring and running a model and data that are already Python objects."""
