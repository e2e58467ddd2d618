"""Tests that a plugin's author can run on their own components."""

from .check import check_config
from .compare import run_difference

__all__ = ["check_config", "run_difference"]
