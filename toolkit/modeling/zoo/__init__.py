"""The built-in image classifiers. Each takes any number of channels and any image shape."""

# Importing the modules registers their models.
from . import airbench, convnet, densenet, preact_resnet, pyramidnet, resnet, shake_shake, vgg  # noqa: F401
