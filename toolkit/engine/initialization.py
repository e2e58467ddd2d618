"""What a new run starts from: inherited preprocessing, and weights that are set from its data."""

import contextlib
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from toolkit.checkpoint.weights import trained_preprocessing
from toolkit.config import CfgNode
from toolkit.data import BatchPlan, index_of
from toolkit.data.subsets import select
from toolkit.modeling import evaluation_mode
from toolkit.tasks import Task
from toolkit.utils import UserError, seeding

logger = logging.getLogger(__name__)

# This size is fixed, so that the weights do not depend on how a run divides its batches.
_BATCH_SIZE = 100


def inherited_preprocessing(
    cfg: CfgNode, info: Mapping[str, Any], stored: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the preprocessing that the weights in `stored` were trained with, as `info` entries.

    Pretrained weights expect images that are normalised as their training images were. The result
    is empty if the file does not tell how that was done, or if its channels do not suit the new
    data.
    """
    earlier = trained_preprocessing(stored)
    names: tuple[str, ...] = ("in_channels", "mean", "std")
    if not all(name in earlier and name in info for name in names):
        return {}
    if cfg.INPUT.CHANNELS not in ("auto", earlier["in_channels"]):
        return {}
    channels = {earlier["in_channels"], info["in_channels"]}
    if len(channels) > 1 and not channels <= {1, 3}:  # Only grey and RGB convert to each other.
        return {}
    if _covers(earlier.get("value_range"), info.get("value_range")) and info["clip"] != [0, 1]:
        # The new range was measured and not configured, and it resembles the old one, so the images
        # probably come from the same sensor.
        names += ("value_range",)
    if not (cfg.INPUT.MEAN and cfg.INPUT.STD):
        logger.info("Images are normalised as they were for %s.", cfg.MODEL.WEIGHTS)
    asked = {"mean": list(cfg.INPUT.MEAN), "std": list(cfg.INPUT.STD)}
    return {name: asked.get(name) or earlier[name] for name in names}


def _covers(earlier: Any, now: Any) -> bool:
    """Return whether each range in `now` fills much of its `earlier` one, and hardly exceeds it."""
    if not (earlier and now and len(earlier) == len(now)):
        return False
    return all(
        high - low > (top - bottom) / 4 and max(bottom - low, high - top) < (top - bottom) / 2
        for (bottom, top), (low, high) in zip(earlier, now, strict=True)
    )


class _InputsSeen(Exception):
    """Ends a forward pass once it has reached the module that is being initialised."""


def initialize_from_data(task: Task, dataset: Any, sharded: bool = False) -> None:
    """Call `initialize_from_data(inputs)` of each module that has this method.

    `inputs` is the module's first argument for `MODEL.INIT_SAMPLES` training samples, which are
    read as for evaluation. Modules are handled in the order in which the task holds them, so a
    later one sees the effect of an earlier one. Modules that took their weights from
    `MODEL.WEIGHTS` are left alone.
    """
    cfg = task.cfg
    for name, module in task.named_modules():
        if not hasattr(type(module), "initialize_from_data") or module in _loaded_modules(task):
            continue
        # `fit` may be given a model that it has trained before.
        if getattr(module, "was_initialized", False):
            continue
        if sharded or dataset is None or index_of(dataset).size is None:
            raise UserError(
                f"{name} is initialised from the training data, which needs a dataset with a "
                "length, and does not work with DISTRIBUTED.FSDP. Start from MODEL.WEIGHTS instead."
            )
        seed = seeding.derive_seed(cfg.SEED, "initialization")
        chosen = np.random.default_rng(seed).permutation(len(dataset))[: cfg.MODEL.INIT_SAMPLES]
        with evaluation_mode(task, seed):
            inputs = _inputs_of(module, task, select(dataset, np.sort(chosen)))
            if not inputs:
                raise UserError(f"{name} has initialize_from_data, but inference never calls it.")
            module.initialize_from_data(torch.cat(inputs))
            module.was_initialized = True
        logger.info("Initialised %s from %d training samples.", name, len(chosen))


def _loaded_modules(task: Task) -> set[nn.Module]:
    model = task.cfg.MODEL
    return set(task.model.get_submodule(model.WEIGHTS_INTO).modules()) if model.WEIGHTS else set()


def _inputs_of(module: nn.Module, task: Task, samples: Any) -> list[Tensor]:
    inputs: list[Tensor] = []

    def keep_input(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs.append(args[0] if args else next(iter(kwargs.values())))
        raise _InputsSeen

    device = next(task.parameters()).device  # A model that `fit` was given may be on any device.
    plan = BatchPlan(_BATCH_SIZE, device=device, test_batch_size=_BATCH_SIZE, rank=0, world_size=1)
    with module.register_forward_pre_hook(keep_input, with_kwargs=True):
        for batch in task.build_eval_loader(samples, plan):
            with contextlib.suppress(_InputsSeen):
                task.inference(batch)
    return inputs
