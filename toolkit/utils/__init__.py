"""Small tools that all other packages share.

Importing this package does not import torch, so `--help` and the first checks of a config are
quick. The submodules `comm`, `device`, `events`, `file_io`, `pictures`, `seeding` and `tables` are
public too.
"""

from .aliases import (
    Batch,
    CheckpointState,
    Info,
    Metrics,
    Range,
    Results,
    Settings,
    Size,
    State,
    StrPath,
)
from .arguments import ArgumentParser, default_argument_parser, image_size, number
from .csv_text import csv_row
from .digests import cached, digest, file_digest
from .errors import Preempted, RunError, UserError, did_you_mean, exit_status, require
from .log import log_caveat, logger
from .output import printable
from .prediction_request import PredictionRequest
from .registry import Registry, find_key, signature_of
from .sample_request import SampleRequest
from .tree import TARGET_KEYS, map_leaves, map_tensors, target_key, tensors_in, to_device, widened

__all__ = [
    "TARGET_KEYS",
    "ArgumentParser",
    "Batch",
    "CheckpointState",
    "Info",
    "Metrics",
    "PredictionRequest",
    "Preempted",
    "Range",
    "Registry",
    "Results",
    "RunError",
    "SampleRequest",
    "Settings",
    "Size",
    "State",
    "StrPath",
    "UserError",
    "cached",
    "csv_row",
    "default_argument_parser",
    "did_you_mean",
    "digest",
    "exit_status",
    "file_digest",
    "find_key",
    "image_size",
    "log_caveat",
    "logger",
    "map_leaves",
    "map_tensors",
    "number",
    "printable",
    "require",
    "signature_of",
    "target_key",
    "tensors_in",
    "to_device",
    "widened",
]
