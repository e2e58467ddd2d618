"""A run folder as any process can see it, without torch: its status, results and metrics."""

import fcntl
import json
from pathlib import Path
from typing import Any

from .errors import UserError
from .metric_rows import rows_of

LOCK = ".lock"
METRICS = "metrics.json"
RESULTS = "results.json"
SAVED_CONFIGS = ("config.yaml", "config_min.yaml")
STATUS = "status.json"


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot create {folder}: {error.strerror}. Change OUTPUT_DIR.") from None


def busy_error(folder: Path) -> UserError:
    return UserError(f"Another job is running in {folder}. Stop it, or change OUTPUT_DIR.")


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if the file is missing or garbled."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


def read_rows(folder: Path) -> list[dict[str, Any]]:
    """The rows of `metrics.json`, without one that a kill cut short."""
    return list(rows_of(folder / METRICS))


def is_locked(folder: Path) -> bool:
    """Whether a job holds `folder`."""
    try:
        with (folder / LOCK).open() as file:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        pass
    return False


def read_status(folder: Path) -> dict[str, Any]:
    """`status.json`, empty if the run never started. A run that was killed counts as stopped.

    Its keys: `state` (running, stopped, failed or finished), `steps_saved`, `max_iter`, and
    `error` and `rank` if it failed.
    """
    status = read_json(folder / STATUS)
    if status.get("state") == "running" and not is_locked(folder):
        status["state"] = "stopped"
    return status
