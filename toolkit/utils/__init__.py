"""Small shared tools. Importing this package does not import torch, so `--help` is instant.

The submodules `comm`, `device`, `events`, `file_io` and `seeding` are public too.
"""

from .arguments import ArgumentParser, default_argument_parser
from .errors import UserError, did_you_mean, exit_status, require
from .registry import Registry

__all__ = [
    "ArgumentParser",
    "Registry",
    "UserError",
    "default_argument_parser",
    "did_you_mean",
    "exit_status",
    "require",
]
