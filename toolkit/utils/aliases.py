"""Names for the types that pass between the packages, for use in annotations."""

import os
from typing import Any, TypedDict

StrPath = str | os.PathLike[str]
"""A path, as text or as an object."""

Size = tuple[int, int]
"""A height and a width, in pixels."""

Range = tuple[float, float]
"""A least and a greatest value."""

Settings = dict[str, Any]
"""Values by name that say how to do something: a part of a config, or keyword arguments."""

State = dict[str, Any]
"""A part of a checkpoint, such as the result of a `state_dict` method."""

Info = dict[str, Any]
"""The facts about the training data that `Task.describe` returns, and checkpoints keep."""

Batch = Any
"""A batch in the form that the user's dataset and collate function give it, whatever that is."""

Metrics = dict[str, float]
"""The values of metrics by their names."""

Results = dict[str, Metrics]
"""The metrics of each dataset, by its name."""


class CheckpointState(TypedDict, total=False):
    """The contents of a checkpoint. A file from another program has other keys than these.

    Attributes:
        format_version: the number of the layout. Only this toolkit's files have it.
        iteration: the last step that was taken, counted from 0.
        config: the run's config, as plain values.
        info: the task's `info`.
        model: the state dict of the task's `model`.
        ema: the same with the averaged weights, if the run keeps an average.
        task: the rest of the task's state dict.
        frozen: the digests of the frozen parameters that were left out.
        training_only: the weights and digests of the modules that only training needs.
        trainer: all else that a resume needs, such as the optimizers and each rank's generators.
        continue_from: the file with the last step's weights, if a hook changed them afterwards.
        shards: the folder that holds the sharded tensors. Opening the file puts them in its place.
    """

    format_version: int
    iteration: int
    config: Settings
    info: Info
    model: State
    ema: State
    task: State
    frozen: dict[str, str]
    training_only: State
    trainer: State
    continue_from: str
    shards: State
