"""Image datasets: the standard ones, class folders and CSV manifests."""

from . import cifar, huggingface, imagenet, mnist  # noqa: F401  (they register their datasets)
