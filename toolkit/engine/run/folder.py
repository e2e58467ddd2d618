"""OUTPUT_DIR: the small files that describe the run in it."""

import datetime
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from toolkit.checkpoint.checkpointer import FINAL, POINTER
from toolkit.config import CfgNode, yaml_text
from toolkit.config.keys import untyped
from toolkit.config.section import changed_from_defaults, to_plain
from toolkit.utils import UserError
from toolkit.utils.file_io import is_url, read_text, write_text
from toolkit.utils.run_status import METRICS, RESULTS, STATUS, read_json

HISTORY = "results_history.jsonl"


def output_dir(cfg: CfgNode) -> Path:
    if not cfg.OUTPUT_DIR or is_url(cfg.OUTPUT_DIR):
        raise UserError(f"OUTPUT_DIR is {cfg.OUTPUT_DIR!r}. Set it to a local or mounted folder.")
    return Path(cfg.OUTPUT_DIR)


def refuse_if_occupied(folder: Path) -> None:
    """Raise UserError if `folder` holds a checkpoint or a row of metrics from an earlier run."""
    metrics = folder / METRICS
    has_rows = metrics.is_file() and metrics.stat().st_size > 0
    if has_rows or (folder / POINTER).exists() or any(folder.glob("model_*.pth")):
        raise UserError(
            f"{folder} already holds a run. Add --resume to continue it, or set another OUTPUT_DIR."
        )


def is_finished(folder: Path) -> bool:
    """Whether the run in `folder` reached its end, whatever config it had."""
    return read_json(folder / STATUS).get("state") == "finished" and (folder / FINAL).exists()


def write_config(folder: Path, cfg: CfgNode) -> None:
    write_text(folder / "config.yaml", cfg.dump())
    write_text(folder / "config_min.yaml", yaml_text.dump(changed_from_defaults(cfg)))


def read_config(folder: Path) -> dict[str, Any]:
    """Return the run's saved config as plain values, or `{}`. No plugins are loaded."""
    path = folder / "config.yaml"
    if not path.exists():
        return {}
    tree = to_plain(untyped(yaml_text.parse(read_text(path, yaml_text.MAX_BYTES), str(path))))
    return tree if isinstance(tree, dict) else {}


def to_json(value: Any, indent: int | None = None) -> str:
    """Return strict JSON, with null in place of NaN and infinity."""

    def strict(item: Any) -> Any:
        if isinstance(item, Mapping):
            return {key: strict(inner) for key, inner in item.items()}
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(strict(value), indent=indent)


def write_results(folder: Path, results: Mapping[str, Any], weights: Mapping[str, Any]) -> None:
    """Write `results.json`, and append the results and the name of their weights to the history."""
    now = datetime.datetime.now().astimezone().isoformat(timespec="seconds")
    history = folder / HISTORY
    earlier = history.read_text() if history.exists() else ""
    write_text(history, earlier + to_json({"time": now, **weights, "results": results}) + "\n")
    write_text(folder / RESULTS, to_json(results, indent=2) + "\n")


def scored_weights(folder: Path) -> str:
    """Return the name of the checkpoint that a finished run's results were computed from."""
    return str(json.loads((folder / HISTORY).read_text().splitlines()[-1])["weights"])
