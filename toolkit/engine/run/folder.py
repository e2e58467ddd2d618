"""OUTPUT_DIR: who may write to it, and the small files that describe the run in it."""

import contextlib
import datetime
import errno
import fcntl
import json
import logging
import math
import os
import socket
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from toolkit.checkpoint.checkpointer import FINAL, POINTER
from toolkit.config import CfgNode, yaml_text
from toolkit.config.keys import untyped
from toolkit.config.section import changed_from_defaults, to_plain
from toolkit.engine.progress import Progress
from toolkit.utils import UserError, comm
from toolkit.utils.errors import Preempted, describe_failure
from toolkit.utils.file_io import is_url, read_text, write_text
from toolkit.utils.run_status import (
    LOCK,
    METRICS,
    RESULTS,
    STATUS,
    busy_error,
    make_folder,
    read_json,
)

from .log import FILE_ONLY

logger = logging.getLogger(__name__)

HISTORY = "results_history.jsonl"

_LOCK_WAIT_S = 3  # a job that was just killed may take a moment to die


def output_dir(cfg: CfgNode) -> Path:
    if not cfg.OUTPUT_DIR or is_url(cfg.OUTPUT_DIR):
        raise UserError(f"OUTPUT_DIR is {cfg.OUTPUT_DIR!r}. Set it to a local or mounted folder.")
    return Path(cfg.OUTPUT_DIR)


def lock(folder: Path) -> IO[str]:
    """Claim `folder` until the returned file is closed or this process dies.

    It is a POSIX record lock, which works over NFS and which loader workers do not inherit.
    """
    make_folder(folder)
    try:
        file = (folder / LOCK).open("a+")
    except OSError as error:
        raise UserError(f"Cannot write in {folder}: {error.strerror}. Change OUTPUT_DIR.") from None
    deadline = time.monotonic() + _LOCK_WAIT_S
    while True:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return file
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                logger.warning(
                    "%s cannot be locked (%s): keep other jobs out of it.", folder, error
                )
                return file
        if time.monotonic() > deadline:
            file.close()
            raise busy_error(folder)
        time.sleep(0.1)


def refuse_if_occupied(folder: Path) -> None:
    """Without --resume, a folder that holds a checkpoint or a metrics row may not be used."""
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
    """The run's saved config as plain values, without loading its plugins. Empty if it has none."""
    path = folder / "config.yaml"
    if not path.exists():
        return {}
    tree = to_plain(untyped(yaml_text.parse(read_text(path, yaml_text.MAX_BYTES), str(path))))
    return tree if isinstance(tree, dict) else {}


def write_status(folder: Path, state: str, progress: Progress, **details: Any) -> None:
    """`state` is running, stopped, failed or finished."""
    steps = {"steps_saved": progress.steps_saved, "max_iter": progress.timeline.max_iter}
    status = {"state": state, **steps, **details, "host": socket.gethostname(), "pid": os.getpid()}
    if comm.is_main_process():
        write_text(folder / STATUS, json.dumps(status, indent=2) + "\n")


@contextlib.contextmanager
def recording_outcome(folder: Path, progress: Progress) -> Iterator[None]:
    """Write how the block ended to the status and to the log."""
    try:
        yield
    except Preempted:
        write_status(folder, "stopped", progress)
        comm.synchronize()  # no rank may exit, and so end the job, while rank 0 still writes
        saved = progress.steps_saved
        message = f"Stopped by a signal with {saved} steps saved. Continue with --resume."
        logger.info("%s", message, extra=FILE_ONLY)
        raise Preempted(message) from None
    except Exception as error:
        logger.error("%s", describe_failure(error)[1], extra=FILE_ONLY)
        with contextlib.suppress(Exception):  # the disk may be what failed
            text = f"{type(error).__name__}: {error}"[:1000]
            write_status(folder, "failed", progress, error=text)
        raise
    write_status(folder, "finished", progress)
    logger.info("The run's files are in %s", folder)


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, in which a number that is not finite is null."""

    def strict(item: Any) -> Any:
        if isinstance(item, Mapping):
            return {key: strict(inner) for key, inner in item.items()}
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(strict(value), indent=indent)


def write_results(folder: Path, results: Mapping[str, Any], weights: Mapping[str, Any]) -> None:
    """Write `results.json`, and add the results to the history with the weights they scored."""
    now = datetime.datetime.now().astimezone().isoformat(timespec="seconds")
    history = folder / HISTORY
    earlier = history.read_text() if history.exists() else ""
    write_text(history, earlier + to_json({"time": now, **weights, "results": results}) + "\n")
    write_text(folder / RESULTS, to_json(results, indent=2) + "\n")


def scored_weights(folder: Path) -> str:
    """The name of the checkpoint that a finished run's results are of."""
    return str(json.loads((folder / HISTORY).read_text().splitlines()[-1])["weights"])
