"""`make gpu-check`: every test and benchmark that needs a GPU, on a machine without a network."""
