"""What a new run starts from: inherited preprocessing, and weights that are set from its data."""

from typing import Any

import numpy as np
import torch

from toolkit.checkpoint.weights import trained_preprocessing
from toolkit.config import CfgNode
from toolkit.data import BatchPlan, DatasetLike, is_map_dataset, select
from toolkit.modeling import evaluation_mode
from toolkit.tasks import Task
from toolkit.utils import CheckpointState, Info, Settings, UserError, logger, seeding

# This size is fixed, so that the weights do not depend on how a run divides its batches.
_BATCH_SIZE = 100


def inherited_preprocessing(cfg: CfgNode, info: Info, stored: CheckpointState) -> Info:
    """Return the preprocessing that the weights in `stored` were trained with, as `info` entries.

    Pretrained weights expect images that are normalised as their training images were. The result
    is empty if the file does not tell how that was done, or if its channels do not suit the new
    data.
    """
    earlier = trained_preprocessing(stored)
    if not earlier.keys() & info >= {"in_channels", "mean", "std"}:
        return {}
    settings = cfg.INPUT
    channels = earlier["in_channels"]
    # Only grey and RGB convert to each other.
    is_suitable = {channels, info["in_channels"]} in ({channels}, {1, 3})
    if not is_suitable or settings.CHANNELS not in ("auto", channels):
        return {}
    inherited = {
        "in_channels": channels,
        "mean": list(settings.MEAN) or earlier["mean"],
        "std": list(settings.STD) or earlier["std"],
    }
    if _covers(earlier.get("value_range"), info.get("value_range")) and info["clip"] != [0, 1]:
        # The new range was measured and not configured, and it resembles the old one, so the images
        # probably come from the same sensor.
        inherited["value_range"] = earlier["value_range"]
    if not (settings.MEAN and settings.STD):
        logger.info("Images are normalised as they were for %s.", cfg.MODEL.WEIGHTS)
    return inherited


def _covers(earlier: Any, now: Any) -> bool:
    """Return whether each range in `now` fills much of its `earlier` one, and hardly exceeds it."""
    if not (earlier and now and len(earlier) == len(now)):
        return False
    return all(
        high - low > (top - bottom) / 4 and max(bottom - low, high - top) < (top - bottom) / 2
        for (bottom, top), (low, high) in zip(earlier, now, strict=True)
    )


class _InputSeen(Exception):
    """Ends a forward pass at the module that is being initialised, and carries its input."""


def _stop_with_input(module: object, args: tuple[object, ...], kwargs: Settings) -> None:
    raise _InputSeen([*args, *kwargs.values()][0])


def initialize_from_data(task: Task, dataset: DatasetLike | None, sharded: bool = False) -> None:
    """Call `initialize_from_data(inputs)` of each module that has this method.

    `inputs` is the module's first argument for `MODEL.INIT_SAMPLES` training samples, which are
    read as for evaluation. Modules are handled in the order in which the task holds them, so a
    later one sees the effect of an earlier one. Modules that took their weights from
    `MODEL.WEIGHTS` are left alone.
    """
    cfg = task.cfg
    loaded = []
    if cfg.MODEL.WEIGHTS:
        loaded = list(task.model.get_submodule(cfg.MODEL.WEIGHTS_INTO).modules())
    for name, module in task.named_modules():
        if not hasattr(type(module), "initialize_from_data") or module in loaded:
            continue
        # `fit` may be given a model that it has trained before.
        if getattr(module, "was_initialized", False):
            continue
        if sharded or not is_map_dataset(dataset):
            raise UserError(
                f"{name} is initialised from the training data, which needs a dataset with a "
                "length, and does not work with DISTRIBUTED.FSDP. Start from MODEL.WEIGHTS instead."
            )
        seed = seeding.derive_seed(cfg.SEED, "initialization")
        chosen = np.random.default_rng(seed).permutation(len(dataset))[: cfg.MODEL.INIT_SAMPLES]
        device = next(task.parameters()).device  # A model given to `fit` may be on any device.
        plan = BatchPlan(
            _BATCH_SIZE, device=device, test_batch_size=_BATCH_SIZE, rank=0, world_size=1
        )
        inputs: list[torch.Tensor] = []
        with evaluation_mode(task, seed):
            with module.register_forward_pre_hook(_stop_with_input, with_kwargs=True):
                for batch in task.build_eval_loader(select(dataset, np.sort(chosen)), plan):
                    try:
                        task.inference(batch)
                    except _InputSeen as seen:
                        inputs += seen.args
            if not inputs:
                raise UserError(f"{name} has initialize_from_data, but inference never calls it.")
            module.initialize_from_data(torch.cat(inputs))
            module.was_initialized = True
        logger.info("Initialised %s from %d training samples.", name, len(chosen))
