"""Image datasets: the standard ones, class folders and CSV manifests."""

from . import huggingface, standard  # noqa: F401  (they register their datasets)
