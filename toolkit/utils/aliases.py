"""Names for the types that pass between the packages, for use in annotations."""

import os
from typing import Any

StrPath = str | os.PathLike[str]
"""A path, as text or as an object."""

Size = tuple[int, int]
"""A height and a width, in pixels."""

Settings = dict[str, Any]
"""Values by name that say how to do something: a part of a config, or keyword arguments."""

State = dict[str, Any]
"""The contents of a checkpoint, or a part of them, such as the result of a `state_dict` method."""

Info = dict[str, Any]
"""The facts about the training data that `Task.describe` returns, and checkpoints keep."""

Datasets = dict[str, Any]
"""Datasets by the names under which their results are reported."""

Metrics = dict[str, float]
"""The values of metrics by their names."""

Results = dict[str, Metrics]
"""The metrics of each dataset, by its name."""
