"""Finding runs and reading them, quickly and without torch."""

import dataclasses
import functools
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from toolkit.cli.launch_folder import LAUNCH, newest_frozen_config
from toolkit.config import yaml_text
from toolkit.config.keys import untyped
from toolkit.config.section import flatten
from toolkit.runs.folder import RESULTS, RunFolder
from toolkit.runs.metrics import known_direction
from toolkit.runs.status import STATUS
from toolkit.utils import UserError, credentials
from toolkit.utils.file_io import read_text, write_text

_COMMANDS = f"{LAUNCH}/commands.txt"
_MOST_SECTIONS = 200
_SECTION_START = re.compile(r"^(?=\w+:)", re.MULTILINE)


@dataclasses.dataclass
class Run:
    """What a run's folder says about the run.

    Attributes:
        config: The config's values by dotted key.
        status: The contents of `status.json`.
        state: finished, running, stopped, pruned, failed or pending.
        facts: What `RunFolder.reported` returns.
        results: The metrics by `DATASET/METRIC`, or nothing if the run is not finished. None stands
            for a value that is not finite.
        main_results: The name of each dataset's main result. Validation data comes first.
    """

    folder: Path
    config: dict[str, Any]
    status: dict[str, Any]
    state: str
    facts: dict[str, Any]
    results: dict[str, Any] = dataclasses.field(default_factory=dict)
    main_results: list[str] = dataclasses.field(default_factory=list)

    @property
    def validates(self) -> bool:
        keys = ("DATASETS.VAL", "DATASETS.FOLDS")
        return any(value for key, value in self.config.items() if key.startswith(keys))

    def add_results(self, dataset: str, metrics: dict[str, Any]) -> None:
        self.results |= {f"{dataset}/{metric}": value for metric, value in metrics.items()}
        best = self.facts.get("metric") or self.config.get("TEST.BEST_METRIC", "")
        numbers = [metric for metric, value in metrics.items() if not isinstance(value, str)]
        main = [metric for metric in numbers if f"/{best}".endswith(f"/{metric}")] or numbers
        self.main_results += [f"{dataset}/{metric}" for metric in main[:1]]

    def lower_is_better(self, name: str) -> bool | None:
        """Return the direction of a result as the run knew it, or None if it did not."""
        mode = self.config.get("TEST.BEST_MODE", "auto")
        metric = name.replace("/unseen/", "/").partition("/")[2]
        if mode != "auto" and self.main_results[0].endswith(f"/{metric}"):
            return bool(mode == "min")
        lower: bool | None = self.facts.get("lower_is_better", {}).get(metric)
        return known_direction(metric) if lower is None else lower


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
    return credentials.hide_all(flatten(tree)) if isinstance(tree, dict) else {}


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
    # The same plugin file has another path in each copy of a project.
    config["PLUGINS"] = [Path(plugin).name for plugin in config.get("PLUGINS", ())]
    files = RunFolder(folder)
    status, scores = files.status(), files.results()
    state = status.get("state", "finished" if scores else "pending")  # --eval-only has no status.
    run = Run(folder, config, status, state, files.reported())
    if state != "finished":
        return run
    later: dict[str, Any] = {}
    for facts in RunFolder(folder / "eval").history():
        # An evaluation of other weights, or of this run before it was extended, does not count.
        is_own = Path(facts["weights"]).parts[-2:] == (
            folder.resolve().name,
            run.facts.get("weights"),
        )
        if is_own and facts["iteration"] == run.facts["iteration"]:
            later |= {f"{k}_eval" if k in scores else k: v for k, v in facts["results"].items()}
    for dataset, metrics in (scores | later).items():
        if isinstance(metrics, dict):
            run.add_results(dataset, metrics)
    return run


def recorded_commands(root: Path) -> list[str]:
    """Return the commands that have run the sweep in `root`, or none if there is no sweep."""
    return read_text(root / _COMMANDS).splitlines() if (root / _COMMANDS).exists() else []


def record_command(root: Path, words: Sequence[str]) -> None:
    commands = dict.fromkeys([*recorded_commands(root), credentials.hide(shlex.join(words))])
    write_text(root / _COMMANDS, "".join(f"{command}\n" for command in commands))
