"""Finding runs and reading them, quickly and without torch."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from toolkit.config import yaml_text
from toolkit.config.keys import untyped
from toolkit.config.section import flatten
from toolkit.runs import RunFolder
from toolkit.runs.metrics import known_direction
from toolkit.utils import Info, Settings, UserError, credentials, file_io

_COMMANDS = "launch/commands.txt"
_MOST_SECTIONS = 200


@dataclass
class Run:
    """What a run's folder says about the run.

    Attributes:
        config: The config's values by dotted key, and the folder's name under `run`.
        status: The contents of `status.json`.
        state: finished, running, stopped, pruned, failed or pending.
        facts: What `RunFolder.reported` returns.
        results: The metrics by `DATASET/METRIC`, or nothing if the run is not finished. None stands
            for a value that is not finite.
        main_results: The name of each dataset's main result. Validation data comes first.
    """

    folder: Path
    config: Settings
    status: dict[str, Any]
    state: str
    facts: Info
    results: dict[str, Any] = field(default_factory=dict)
    main_results: list[str] = field(default_factory=list)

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
            return mode == "min"
        lower = self.facts.get("lower_is_better", {}).get(metric)
        return known_direction(metric) if lower is None else lower


def find_runs(tops: Sequence[str]) -> list[Path]:
    """Return the run folders at or below each of `tops`, without duplicates."""
    found = []
    seen = set()
    for top in map(os.path.expanduser, tops):
        if not os.path.isdir(top):
            raise UserError(f"{top} is not a folder. Give a run's OUTPUT_DIR, or one above it.")
        for parent, folders, files in os.walk(top, followlinks=True):
            folder = Path(parent)
            real = os.path.realpath(parent)
            started = "config.yaml" in files and ("status.json" in files or "results.json" in files)
            if real in seen:
                folders.clear()
            elif started or ("launch" in folders and _frozen_config(folder)):
                found.append(folder)
                folders[:] = set(folders) - {"eval", "debug", "launch"}
            seen.add(real)
            folders.sort()
    if not found:
        raise UserError(f"There are no runs in {', '.join(tops)}.")
    return found


def _frozen_config(folder: Path) -> Path | None:
    return max(folder.glob("launch/config-*.yaml"), key=os.path.getmtime, default=None)


@lru_cache(maxsize=1024)
def _parse_section(text: str) -> Settings:
    """Parse a top-level section. It is cached because parsing is slow and runs share sections."""
    tree = untyped(yaml_text.parse(text, ""))
    return credentials.hide_all(flatten(tree)) if isinstance(tree, dict) else {}


def _read_config(folder: Path) -> Settings:
    path = folder / "config.yaml"
    if not path.exists():
        path = _frozen_config(folder) or path
    text = file_io.read_text(path, yaml_text.MAX_BYTES)
    sections = re.split(r"(?m)^(?=\w+:)", text)
    config = {}
    if "&" in text or len(sections) > _MOST_SECTIONS:  # The limits must hold for the whole file.
        sections = [text]
    try:
        for section in sections:
            config.update(_parse_section(section))
    except UserError as error:
        raise UserError(f"{path} is not a run's config: {str(error).partition(': ')[2]}") from None
    if "SOLVER.BASE_LR" not in config:
        raise UserError(f"{path} is not a run's config.")
    # The same plugin file has another path in each copy of a project.
    config["PLUGINS"] = list(map(os.path.basename, config.get("PLUGINS", ())))
    return config | {"run": str(folder)}


def read_run(folder: Path) -> Run:
    """Read a run's folder. Raise a UserError if its config is damaged."""
    files = RunFolder(folder)
    status = files.status()
    scores = files.results()
    facts = files.reported()
    state = status.get("state", "finished" if scores else "pending")  # --eval-only has no status.
    run = Run(folder, _read_config(folder), status, state, facts)
    if state != "finished":
        return run
    later = {}
    for entry in RunFolder(folder / "eval").history():
        # An evaluation of other weights, or of this run before it was extended, does not count.
        is_own = Path(entry["weights"]).parts[-2:] == (folder.resolve().name, facts.get("weights"))
        if is_own and entry["iteration"] == facts["iteration"]:
            for dataset, metrics in entry["results"].items():
                later[f"{dataset}_eval" if dataset in scores else dataset] = metrics
    for dataset, metrics in (scores | later).items():
        if isinstance(metrics, dict):
            run.add_results(dataset, metrics)
    return run


def recorded_commands(root: Path) -> list[str]:
    """Return the commands that have run the sweep in `root`, or none if there is no sweep."""
    return file_io.read_text(root / _COMMANDS).splitlines() if (root / _COMMANDS).exists() else []


def record_command(root: Path, command: str) -> None:
    commands = dict.fromkeys([*recorded_commands(root), credentials.hide(command)])
    file_io.write_text(root / _COMMANDS, "\n".join(commands) + "\n")
