"""Reading weights in the forms that transformers, timm and safetensors write."""

import copy
import functools
import json
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from toolkit.utils import UserError, require, torch_compat
from toolkit.utils.file_io import read_text

from .archive import DamagedCheckpointError
from .lazy import LazyTensor, read_all

logger = logging.getLogger(__name__)

_FILES = ("model.safetensors", "diffusion_pytorch_model.safetensors", "pytorch_model.bin")
INDEX_SUFFIX = ".index.json"


def weights_file(folder: Path) -> Path | None:
    """Return the file of a `save_pretrained` folder that holds or indexes the weights."""
    candidates = (folder / f"{name}{suffix}" for name in _FILES for suffix in ("", INDEX_SUFFIX))
    return next((path for path in candidates if path.is_file()), None)


def read_safetensors(file: Path, lazily: bool) -> dict[str, Any]:
    library = require("safetensors.torch", extra="export")

    def fetch(name: str, rows: slice | None) -> torch.Tensor:
        # safetensors memory-maps the file, and pages that were read count as used memory until it
        # is closed, so open it anew for each tensor.
        with library.safe_open(file, "pt") as opened:
            whole: torch.Tensor = opened.get_tensor(name)
            return (whole if rows is None else whole[rows]).clone()

    try:
        if not lazily:
            return dict(library.load_file(file))
        with library.safe_open(file, "pt") as opened:
            return {
                name: LazyTensor.like(opened.get_tensor(name), functools.partial(fetch, name))
                # Use the same order as `load_file`.
                for name in getattr(opened, "offset_keys", opened.keys)()
            }
    except Exception as error:
        raise DamagedCheckpointError(file, str(error)) from None


def read_shards(index: Path, read: Callable[[Path], Mapping[str, Any]]) -> dict[str, Any]:
    try:
        names = sorted(
            {Path(name).name for name in json.loads(read_text(index))["weight_map"].values()}
        )
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(
            f"{index} does not list shards under `weight_map`. Save it again."
        ) from None
    return {name: value for shard in names for name, value in read(index.with_name(shard)).items()}


def is_transformers_model(model: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__)


def as_transformers_reads(
    model: nn.Module, weights: Mapping[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """Return the weights under the names that `model` uses, and the names of the unused ones.

    transformers saves some models under other names than they have in memory, adds or drops the
    base model's prefix, and leaves out tied weights. Its own loader handles all of that, so it is
    used unless the weights are lazy and match by prefix alone.
    """
    if any(isinstance(value, LazyTensor) for value in weights.values()):
        matched = _matched_by_prefix(model, weights)
        if matched:
            return matched
        logger.warning(
            "Only transformers can match these weights to the model, so for a moment each rank "
            "holds all of them."
        )
    with torch_compat.without_dispatch_modes():
        return _matched_by_transformers(model, read_all(weights))


def _matched_by_prefix(
    model: Any, weights: Mapping[str, Any]
) -> tuple[dict[str, Any], list[str]] | None:
    """Match weights without reading them, if only the head differs. Otherwise return None."""
    own, prefix = model.state_dict(), f"{model.base_model_prefix}."
    names = {name.removeprefix(prefix): name for name in own}
    theirs = {name.removeprefix(prefix): name for name in weights}
    found = {names[short]: weights[name] for short, name in theirs.items() if short in names}
    unused = [name for short, name in theirs.items() if short not in names]
    found = with_tied(found, model)
    missing = own.keys() - found.keys()
    base = {name.partition(".")[0] for name in model.base_model.state_dict()} - {"pooler"}
    in_base = any(
        name.removeprefix(prefix).partition(".")[0] in base for name in (*missing, *unused)
    )
    may_be_renamed = {own[name].shape for name in missing} & {weights[n].shape for n in unused}
    return None if in_base or may_be_renamed else (found, sorted(unused))


def _matched_by_transformers(
    model: Any, weights: Mapping[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    from transformers.utils import logging as its_logging

    verbosity = its_logging.get_verbosity()
    its_logging.set_verbosity_error()  # the caller reports what is left out
    try:
        loaded, report = type(model).from_pretrained(
            None,
            config=copy.deepcopy(model.config),
            state_dict=dict(weights),
            dtype=model.dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    finally:
        its_logging.set_verbosity(verbosity)
    misshapen = [
        entry if isinstance(entry, str) else entry[0] for entry in report["mismatched_keys"]
    ]
    invented = {*report["missing_keys"], *misshapen}
    found = {name: value for name, value in loaded.state_dict().items() if name not in invented}
    return found, sorted(report["unexpected_keys"])


def with_tied(weights: Mapping[str, Any], model: nn.Module) -> dict[str, Any]:
    """Add the missing names of tied weights, because safetensors stores only one name of each."""
    own = model.state_dict(keep_vars=True)
    tensors = {name: value for name, value in own.items() if torch.is_tensor(value)}
    stored = {id(tensor): weights[name] for name, tensor in tensors.items() if name in weights}
    missing = {name: id(tensor) for name, tensor in tensors.items() if name not in weights}
    return {**weights, **{name: stored[key] for name, key in missing.items() if key in stored}}
