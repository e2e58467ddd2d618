"""Finding runs and reading them, quickly and without torch."""

import dataclasses
import functools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from toolkit.cli.launch_folder import LAUNCH, newest_frozen_config
from toolkit.config import yaml_text
from toolkit.config.keys import untyped
from toolkit.config.section import flatten
from toolkit.runs.folder import RESULTS, RunFolder
from toolkit.runs.status import STATUS
from toolkit.utils import UserError
from toolkit.utils.file_io import read_text

_MOST_SECTIONS = 200
_SECTION_START = re.compile(r"^(?=\w+:)", re.MULTILINE)


@dataclasses.dataclass
class Run:
    """What a run's folder says about the run.

    Attributes:
        config: The config's values by dotted key.
        state: finished, running, stopped, failed or pending.
        results: The metrics by `DATASET/METRIC`, or nothing if the run is not finished. None stands
            for a value that is not finite.
        max_iter: The run's length in steps, or 0 if it never started.
    """

    folder: Path
    config: dict[str, Any]
    state: str
    error: str = ""
    results: dict[str, Any] = dataclasses.field(default_factory=dict)
    max_iter: int = 0


def find_runs(folders: Sequence[str]) -> list[Path]:
    """Return the run folders at or below each of `folders`, without duplicates."""
    found: dict[Path, Path] = {}
    for name in folders:
        top = Path(name).expanduser()
        if not top.is_dir():
            raise UserError(f"{name} is not a folder. Give a run's OUTPUT_DIR, or one above it.")
        for folder in _walk(top):
            found.setdefault(folder.resolve(), folder)
    if not found:
        raise UserError(f"There are no runs in {', '.join(folders)}.")
    return list(found.values())


def _walk(top: Path) -> Iterator[Path]:
    seen = set()
    for parent, folders, files in os.walk(top, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        started = "config.yaml" in files and (STATUS in files or RESULTS in files)
        if started or (LAUNCH in folders and newest_frozen_config(Path(parent))):
            yield Path(parent)
            folders[:] = [name for name in folders if name not in ("eval", "debug", LAUNCH)]
        folders.sort()


@functools.lru_cache(maxsize=1024)
def _parse_section(text: str) -> dict[str, Any]:
    """Parse a top-level section. It is cached because parsing is slow and runs share sections."""
    tree = untyped(yaml_text.parse(text, ""))
    return flatten(tree) if isinstance(tree, dict) else {}


def _read_config(path: Path) -> dict[str, Any]:
    text = read_text(path, yaml_text.MAX_BYTES)
    sections = _SECTION_START.split(text)
    if "&" in text or len(sections) > _MOST_SECTIONS:  # the limits must hold for the whole file
        sections = [text]
    try:
        return {key: value for each in sections for key, value in _parse_section(each).items()}
    except UserError as error:
        raise UserError(f"{path} is not a run's config: {str(error).partition(': ')[2]}") from None


def read_run(folder: Path) -> Run:
    """Read a run's folder. Raise a UserError if its config is damaged."""
    path = folder / "config.yaml"
    path = path if path.exists() else newest_frozen_config(folder) or path
    config = _read_config(path)
    if "SOLVER.BASE_LR" not in config:
        raise UserError(f"{path} is not a run's config.")
    status, scores = RunFolder(folder).status(), RunFolder(folder).results()
    state = status.get("state", "finished" if scores else "pending")  # --eval-only has no status
    results = {
        f"{dataset}/{metric}": value
        for dataset, metrics in scores.items()
        if state == "finished" and isinstance(metrics, dict)
        for metric, value in metrics.items()
    }
    error = status.get("error", "") if state == "failed" else ""
    return Run(folder, config, state, error, results, status.get("max_iter", 0))
