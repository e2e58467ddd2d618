"""Finding the first difference between two states or two runs, bit for bit."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from toolkit.checkpoint import read_checkpoint
from toolkit.config.keys import shorten
from toolkit.runs import read_json, read_rows
from toolkit.runs.folder import FINAL, RESULTS

_MISSING = "(missing)"


def differences(first: Any, second: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Yield the path and a description of each value that differs between two nested states."""
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        for key in {**first, **second}:
            inner = f"{path}.{key}" if path else str(key)
            yield from differences(first.get(key, _MISSING), second.get(key, _MISSING), inner)
    elif isinstance(first, list | tuple) and isinstance(second, list | tuple):
        if len(first) != len(second):
            yield path, f"{len(first)} entries against {len(second)}"
        for index, pair in enumerate(zip(first, second, strict=False)):
            yield from differences(*pair, f"{path}[{index}]")
    elif isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        if (first.shape, first.dtype) != (second.shape, second.dtype):
            yield path, f"shape {tuple(first.shape)} against {tuple(second.shape)}, or another type"
        elif not ((first == second) | (first.isnan() & second.isnan())).all():
            yield path, f"by up to {(first.double() - second.double()).abs().max():.3g}"
    elif type(first) is not type(second) or repr(first) != repr(second):
        yield path, f"{shorten(first)} against {shorten(second)}"


def _outcome(folder: Path) -> dict[str, Any]:
    state = read_checkpoint(folder / FINAL)
    trainer = state["trainer"]
    for own in trainer["ranks"]:
        own.pop("keys_read", None)  # a resume itself reads other keys
    rows = {
        f"row {index} (iteration {row['iteration']})": {
            name: value for name, value in row.items() if not name.startswith("time/")
        }
        for index, row in enumerate(read_rows(folder))
    }
    return {
        "hooks": {f"rank{rank}": own.pop("hooks") for rank, own in enumerate(trainer["ranks"])},
        **{key: state.get(key) for key in ("iteration", "model", "task", "ema")},
        **{key: trainer[key] for key in ("optimizers", "schedules", "scalers", "ranks")},
        "metrics.json": rows,
        "validation": trainer["validation"],
        "results.json": read_json(folder / RESULTS),
    }


def run_difference(first: str | os.PathLike[str], second: str | os.PathLike[str]) -> str | None:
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
