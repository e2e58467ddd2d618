"""The built-in image classifiers. Each takes any number of channels and any image shape."""

# Importing the modules registers their models.
from . import densenet, plain, resnet, shake_shake  # noqa: F401
