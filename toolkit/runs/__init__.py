"""A run's folder: its lock, status, config, metrics and results. Nothing here imports torch."""

from .folder import RunFolder, weights_path
from .metrics import read_rows
from .status import read_json, read_status

__all__ = ["RunFolder", "read_json", "read_rows", "read_status", "weights_path"]
