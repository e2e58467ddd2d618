"""Finding the first difference between two states or two runs, bit for bit."""

import random
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from toolkit.checkpoint import read_checkpoint
from toolkit.config.keys import shorten
from toolkit.runs import read_json, read_rows
from toolkit.runs.folder import FINAL, RESULTS
from toolkit.utils import StrPath, torch_compat

_MISSING = "(missing)"
_MAX_DEPTH = 4


def differences(first: object, second: object, path: str = "") -> Iterator[tuple[str, str]]:
    """Yield the path and a description of each value that differs between two nested states."""
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        for key in {**first, **second}:
            inner = f"{path}.{key}" if path else str(key)
            yield from differences(first.get(key, _MISSING), second.get(key, _MISSING), inner)
    elif isinstance(first, list | tuple) and isinstance(second, list | tuple):
        for index, pair in enumerate(zip_longest(first, second, fillvalue=_MISSING)):
            yield from differences(*pair, f"{path}[{index}]")
    elif isinstance(first, Tensor) and isinstance(second, Tensor):
        if (first.shape, first.dtype) != (second.shape, second.dtype):
            yield path, f"shape {tuple(first.shape)} against {tuple(second.shape)}, or another type"
        elif not ((first == second) | (first.isnan() & second.isnan())).all():
            yield path, f"by up to {(first.double() - second.double()).abs().max():.3g}"
    elif type(first) is not type(second) or repr(first) != repr(second):
        yield path, f"{shorten(first)} against {shorten(second)}"


def plain_attributes(thing: object, depth: int = 0) -> dict[str, object]:
    """Copy the attributes of a plugin's object as plain values. Any other object gives none."""
    if type(thing).__module__.partition(".")[0] in ("toolkit", "torch", "builtins"):
        return {}
    skipped = "trainer", "cfg", *torch_compat.MODULE_TABLES, *getattr(thing, "transient_state", ())
    return {
        name: _plain(value, depth + 1)
        for name, value in getattr(thing, "__dict__", {}).items()
        if name not in skipped and "_hooks" not in name and not name.startswith("_opt")
    }


def _plain(value: object, depth: int) -> object:
    match value:
        case None | int() | float() | str():
            return value if type(value).__module__ == "builtins" else repr(value)
        case Tensor():
            return value.detach().cpu().as_subclass(Tensor)
        case np.ndarray() | np.generic():
            return repr(value.tolist())
        case torch.Generator():
            return value.get_state()
        case np.random.Generator():
            return value.bit_generator.state
        case random.Random():
            return hash(value.getstate()[1])
        case _ if depth >= _MAX_DEPTH or isinstance(value, torch.nn.Module | Path):
            return None
        case Mapping():
            keys = [key for key in value if isinstance(key, str | int)]
            return {str(key): _plain(value[key], depth + 1) for key in keys}
        case set():
            return _plain(sorted(value, key=repr), depth)
        case list() | tuple() | deque():
            return [_plain(item, depth + 1) for item in value]
    return plain_attributes(value, depth)


def _outcome(folder: Path) -> dict[str, object]:
    state = read_checkpoint(folder / FINAL)
    trainer = state["trainer"]
    hooks = {}
    for rank, own in enumerate(trainer["ranks"]):
        own.pop("keys_read", None)  # A resume itself reads other keys.
        hooks[f"rank{rank}"] = own.pop("hooks")
    rows = {
        f"row {index} (iteration {row['iteration']})": {
            name: value for name, value in row.items() if not name.startswith("time/")
        }
        for index, row in enumerate(read_rows(folder))
    }
    return {
        "hooks": hooks,
        **{key: state.get(key) for key in ("iteration", "model", "task", "ema")},
        **{key: trainer[key] for key in ("optimizers", "schedules", "scalers", "ranks")},
        "metrics.json": rows,
        "validation": trainer["validation"],
        "results.json": read_json(folder / RESULTS),
    }


def run_difference(first: StrPath, second: StrPath) -> str | None:
    """Compare two finished runs bit for bit, such as a resumed run and an uninterrupted one.

    The comparison covers the weights and their moving averages, the state of optimizers, hooks and
    random generators, `metrics.json` without its timings, and `results.json`.

    Args:
        first: The folder of one run, which holds its `model_final.pth`.
        second: The folder of the other run.

    Returns:
        A description of the first difference, or None if the runs are identical.

    Raises:
        UserError: If a folder has no readable final checkpoint.
    """
    found = differences(_outcome(Path(first)), _outcome(Path(second)))
    return next((f"{path} differs: {how}" for path, how in found), None)
