"""Weights as transformers, timm and safetensors write them."""

import copy
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from toolkit.utils import UserError
from toolkit.utils.file_io import read_text

_FILES = ("model.safetensors", "diffusion_pytorch_model.safetensors", "pytorch_model.bin")
INDEX_SUFFIX = ".index.json"


def weights_file(folder: Path) -> Path | None:
    """The file of a `save_pretrained` folder that holds its weights, or lists their shards."""
    candidates = (folder / f"{name}{suffix}" for name in _FILES for suffix in ("", INDEX_SUFFIX))
    return next((path for path in candidates if path.is_file()), None)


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
    model: Any, weights: Mapping[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """The weights under the names that `model` has, and the names of those that it has no use for.

    transformers saves some models under other names than they have in memory, adds or drops the
    base model's prefix, and leaves tied weights out. Its own loader knows all that.
    """
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # the caller reports what is left out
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
        logging.set_verbosity(verbosity)
    misshapen = [
        entry if isinstance(entry, str) else entry[0] for entry in report["mismatched_keys"]
    ]
    invented = {*report["missing_keys"], *misshapen}
    found = {name: value for name, value in loaded.state_dict().items() if name not in invented}
    return found, sorted(report["unexpected_keys"])
