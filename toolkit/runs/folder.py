"""`RunFolder`: the files that describe a run."""

import datetime
import json
import math
import os
import re
import socket
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO, Self

from toolkit.config import CfgNode, yaml_text
from toolkit.config.keys import untyped
from toolkit.config.section import changed_from_defaults, to_plain
from toolkit.utils import Preempted, StrPath, UserError, credentials, logger, signals
from toolkit.utils.file_io import is_url, read_text, write_text

from .lock import is_locked, try_lock
from .metrics import METRICS, rows_from_end, to_json
from .status import STATUS, Record, read_json, read_status, write_status

BEST = "model_best.pth"
FINAL = "model_final.pth"
STABLE = "model_stable.pth"
RESUMABLE = re.compile(r"model_(\d{7,}|final)\.pth")
POINTER = "last_checkpoint"
CONFIG = "config.yaml"
ENVIRONMENT = "env.yaml"
RESULTS = "results.json"
HISTORY = "results_history.jsonl"
STOPS = "stops.json"

_DYING_S = 3.0  # A job that was just killed may take this long to release its lock.
_TRIES_PER_S = 10


class RunFolder:
    """The folder of a run, which need not exist yet. Any process may read it at any time.

    Args:
        path: the run's `OUTPUT_DIR`.

    Attributes:
        path: the folder, as a `Path`.
    """

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path).expanduser()

    @classmethod
    def of(cls, cfg: CfgNode) -> Self:
        """Return the folder that a config's `OUTPUT_DIR` names.

        Raises:
            UserError: if that key is empty or a URL.
        """
        if not cfg.OUTPUT_DIR or is_url(cfg.OUTPUT_DIR):
            raise UserError(
                f"OUTPUT_DIR is {cfg.OUTPUT_DIR!r}. Set it to a local or mounted folder."
            )
        return cls(cfg.OUTPUT_DIR)

    def create(self) -> None:
        """Make the folder, or raise a `UserError`."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(
                f"Cannot create {self.path}: {error.strerror}. Change OUTPUT_DIR."
            ) from None

    # One job at a time

    def is_locked(self) -> bool:
        """Return whether a job is running in the folder."""
        return is_locked(self.path)

    def refuse_if_locked(self) -> None:
        """Raise a `UserError` if a job is running in the folder."""
        if self.is_locked():
            raise UserError(
                f"Another job is running in {self.path}. Stop it, or change OUTPUT_DIR."
            )

    def lock(self, patience: float = _DYING_S) -> IO[str]:
        """Create and lock the folder, until the returned file is closed or this process dies.

        Args:
            patience: the seconds to wait for the lock, unless its holder is known to be alive.

        Raises:
            UserError: if another job has locked the folder.
            Preempted: if a stop signal arrives during the wait.
        """
        self.create()
        tries = 0  # The watchdog takes a changing integer for a sign of life.
        while not (file := try_lock(self.path)):
            waited = tries / _TRIES_PER_S
            if waited >= patience or (waited >= _DYING_S and self._runs_on_this_machine()):
                self.refuse_if_locked()
            if signals.stop_requested():
                raise Preempted(f"Stopped by a signal while waiting for {self.path}.")
            if waited == _DYING_S:
                text = "%s is locked. Waiting up to %d s, in case the job that locked it has died."
                logger.warning(text, self.path, patience)
            tries += 1
            time.sleep(1 / _TRIES_PER_S)
        return file

    def _runs_on_this_machine(self) -> bool:
        status = self.status()
        if status.get("state") == "running" and status.get("host") == socket.gethostname():
            with suppress(OSError):
                return os.getpgid(status["pid"]) >= 0
        return False

    def has_checkpoint(self) -> bool:
        """Return whether the run has saved anything."""
        return any(self.path.glob("model_*.pth"))

    def refuse_if_occupied(self, resume: bool = False, reports: Iterable[str] = ()) -> None:
        """Raise a `UserError` if a run in this folder would replace files that are not its own.

        Args:
            resume: whether an earlier run in the folder is to be continued. If not, it is refused.
            reports: the names of further files or folders that the run will write.
        """
        path = self.path
        has_run = self.has_checkpoint() or (path / POINTER).exists()
        if not resume and (has_run or any(rows_from_end(path / METRICS))):
            raise UserError(
                f"{path} already holds a run. Add --resume to continue it, or set another "
                "OUTPUT_DIR."
            )
        if has_run or "state" in self.status():
            return
        # An evaluation writes no status, so its folder is known by `env.yaml`.
        with suppress(OSError):
            if (path / ENVIRONMENT).read_bytes().startswith(b"toolkit: "):
                return
        own = [CONFIG, "config_min.yaml", ENVIRONMENT, "curves.png", METRICS, RESULTS, STATUS]
        for name in [*own, *reports]:
            if (path / name).exists():
                raise UserError(
                    f"{path / name} was not written by a run, and would be replaced. Move "
                    "it, or set another OUTPUT_DIR."
                )

    # Status

    def status(self) -> Record:
        """Return what `read_status` does."""
        return read_status(self.path)

    def is_finished(self) -> bool:
        """Return whether the run reached its end, whatever config it had."""
        return self.status().get("state") == "finished" and (self.path / FINAL).exists()

    def record_failure(self, error: str) -> None:
        """Mark the run as failed, from outside. A job that was killed cannot do that itself."""
        status = self.status()
        if status.get("state") != "finished" and not self.is_locked():
            status.pop("rank", None)  # It is left over from an earlier failure.
            write_status(self.path, status | {"state": "failed", "error": error})

    def forget_failure(self) -> None:
        """Remove the status if it is that of a failed job."""
        if self.status().get("state") == "failed":
            (self.path / STATUS).unlink()

    def record_pruned(self) -> None:
        """Mark a stopped run as one that its sweep has given up."""
        status = self.status()
        if status.get("state") == "stopped":
            write_status(self.path, status | {"state": "pruned"})

    def stops(self) -> dict[str, Record]:
        """Return what is known of each `--stop-at` that the run has reached.

        An entry's `score` is the validation score there, signed so that higher is better, or None
        if it is not finite. There is no `score` if the run was already past that point.
        """
        return read_json(self.path / STOPS)

    def record_stop(self, length: str, facts: Record) -> None:
        write_text(self.path / STOPS, to_json({length: facts} | self.stops()) + "\n")

    # Config and results

    def config(self) -> Record:
        """Return the saved config as plain values, or `{}`. No plugins are loaded."""
        path = self.path / CONFIG
        if not path.exists():
            return {}
        tree = to_plain(untyped(yaml_text.parse(read_text(path, yaml_text.MAX_BYTES), str(path))))
        return tree if isinstance(tree, dict) else {}

    def write_config(self, cfg: CfgNode) -> None:
        """Save the whole config, and beside it the keys that differ from their defaults."""
        write_text(self.path / CONFIG, cfg.dump())
        write_text(self.path / "config_min.yaml", yaml_text.dump(changed_from_defaults(cfg)))

    def results(self) -> Record:
        """Return the final metrics by dataset name, or `{}` if there are none yet."""
        return read_json(self.path / RESULTS)

    def write_results(self, results: Record, facts: Record) -> None:
        """Write `results.json`, and append the results to the history with `facts` about them."""
        now = datetime.datetime.now().astimezone().isoformat(timespec="seconds")
        history = self.path / HISTORY
        earlier = history.read_text() if history.exists() else ""
        entry = {"time": now, **credentials.hide_all(facts), "results": results}
        write_text(history, earlier + to_json(entry) + "\n")
        write_text(self.path / RESULTS, to_json(results, indent=2) + "\n")

    def history(self) -> list[Record]:
        """Return the facts about each set of results, oldest first, with those under `results`."""
        try:
            return list(map(json.loads, (self.path / HISTORY).read_text().splitlines()))
        except (OSError, ValueError):
            return []

    def reported(self) -> Record:
        """Return the facts about the latest results, or `{}`.

        `weights` is the name of the checkpoint that was scored, and `iteration` is its last step.
        `metric` is the main metric's name, and `lower_is_better` has each metric's direction.
        """
        return next(reversed(self.history()), {})

    def weights(self) -> Path | None:
        """Return the checkpoint that the run reported, or its newest if it is not finished."""
        name = self.reported().get("weights")
        if name and (self.path / RESULTS).exists():
            return self.path / name
        return next(iter(resumable(self.path) or self.path.glob(BEST)), None)


def resumable(folder: Path) -> list[Path]:
    """Return the paths of a run's final and periodic checkpoints, newest first."""
    found = [path for path in folder.glob("*.pth") if RESUMABLE.fullmatch(path.name)]
    return sorted(found, key=step_of, reverse=True)


def periodic_name(iteration: int) -> str:
    return f"model_{iteration:07d}.pth"


def step_of(checkpoint: Path) -> float:
    """Return the last step of a periodic checkpoint. That of the final one counts as infinite."""
    return math.inf if checkpoint.name == FINAL else int(checkpoint.stem.removeprefix("model_"))


def weights_path(path: StrPath) -> str:
    """Return `path`, or if it is a run's folder, the checkpoint that `RunFolder.weights` names."""
    text = os.fspath(path)
    return text if is_url(text) else str(RunFolder(text).weights() or text)
