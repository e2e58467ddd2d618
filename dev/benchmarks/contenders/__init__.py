"""The same training, written for each library. Each module has `train(trial)`."""
