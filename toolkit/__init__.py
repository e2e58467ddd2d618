"""A training toolkit for PyTorch: registries, one trainer, and runs that resume exactly."""

__version__ = "2.0.0"
