"""Reading a run's status, results and metrics from any process, without importing torch."""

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
    """Return the object in a JSON file, or an empty dict if the file is missing or damaged."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


def read_rows(folder: Path) -> list[dict[str, Any]]:
    """Return the rows of the folder's `metrics.json`, except any that a kill cut short."""
    return list(rows_of(folder / METRICS))


def is_locked(folder: Path) -> bool:
    """Return whether a running job holds the lock of `folder`."""
    try:
        with (folder / LOCK).open() as file:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        pass
    return False


def read_status(folder: Path) -> dict[str, Any]:
    """Return the contents of `status.json`, or an empty dict if the run never started.

    The keys are `state` (running, stopped, failed or finished), `steps_saved` and `max_iter`, and
    also `error` and `rank` if the run failed. A run that was killed is reported as stopped.
    """
    status = read_json(folder / STATUS)
    if status.get("state") == "running" and not is_locked(folder):
        status["state"] = "stopped"
    return status
