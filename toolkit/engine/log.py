"""A run's log, and what the run says there about its environment, its model and its config."""

import logging.handlers
import os
import platform
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Self

import torch
import torchvision
from tabulate import tabulate

import toolkit
from toolkit.config import CfgNode, reads, yaml_text
from toolkit.config.merging import source_of
from toolkit.config.plugins import (
    edited_since_import,
    load_plugin,
    loaded_plugins,
    names_looked_up,
    source_digests,
)
from toolkit.data import Datasets, index_of
from toolkit.launch.environment import unused_allocation
from toolkit.modeling import count_macs
from toolkit.runs.folder import ENVIRONMENT
from toolkit.runs.status import FILE_ONLY
from toolkit.tasks import Task
from toolkit.utils import comm, credentials, device, file_io, log_caveat, logger, seeding, to_device

from .runtime import Runtime

PLUGIN_CODE = "code of the plugin "


class RunLog(logging.Handler):
    """A context in which to log to the terminal on rank 0, and to a file on every rank.

    It captures the toolkit's and plugins' records from INFO up, and all other warnings. They are
    kept in memory until `begin`, so that a refused start does not change the file.
    """

    def __init__(self) -> None:
        super().__init__()
        self.caveats: list[str] = []
        # This handler passes each record on at once, or keeps it if there is no target yet.
        self._file = logging.handlers.MemoryHandler(capacity=1)

    def __enter__(self) -> Self:
        plugins = [load_plugin(name).__name__.partition(".")[0] for name in loaded_plugins()]
        loggers = map(logging.getLogger, ["toolkit", "__main__", *plugins])
        self._without_level = [each for each in loggers if not each.level]
        for each in self._without_level:
            each.setLevel(logging.INFO)
        logging.root.addHandler(self)
        return self

    def __exit__(self, *error: object) -> None:
        logging.root.removeHandler(self)
        for each in self._without_level:
            each.setLevel(logging.NOTSET)
        if self._file.target:
            self._file.target.close()

    def begin(self, runtime: Runtime, folder: Path) -> None:
        """Open the log file, and describe the run's start there and in `env.yaml`."""
        rank = comm.get_rank()
        path = folder / (f"log.txt.rank{rank}" if rank else "log.txt")
        file = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
        file.setFormatter(logging.Formatter("[%(asctime)s %(levelname)s] %(message)s"))
        self._file.setTarget(file)
        _log_start(runtime, folder)

    def repeat_caveats(self) -> None:
        for text in self.caveats:
            logger.warning("%s", text)

    def emit(self, record: logging.LogRecord) -> None:
        # The record is changed in place, so that the handlers after this one get no secret either.
        record.msg = credentials.hide(record.getMessage())
        record.args = None
        if getattr(record, "caveat", False):
            if record.msg in self.caveats:
                return
            self.caveats.append(record.msg)
        self._file.emit(record)
        if comm.is_main_process() and not getattr(record, "file_only", False):
            warning = "warning: " if record.levelno >= logging.WARNING else ""
            # A closed terminal must not end the run.
            with suppress(OSError, UnicodeError):
                print(warning + self.format(record), flush=True)


def environment(runtime: Runtime, trainer: type) -> dict[str, object]:
    """Return what affects a run's exact results besides its config. Warnings quote the keys."""
    facts = {
        "process count": runtime.plan.world_size,
        "thread count": runtime.threads,
        "number of accumulation steps": runtime.plan.accumulation_steps,
        "device": device.describe(runtime.device),
        "precision": runtime.precision,
        "torch version": str(torch.__version__),
        "toolkit version": toolkit.__version__,
    }
    modules = list(map(load_plugin, runtime.cfg.PLUGINS))
    if not trainer.__module__.startswith("toolkit."):
        modules.append(sys.modules[trainer.__module__])
    return facts | {PLUGIN_CODE + k: v for k, v in source_digests(modules).items()}


def _code_state() -> str:
    """Return the working directory's git commit, marked as dirty if files have changed since."""
    command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=12"]
    try:
        return subprocess.check_output(
            command, stderr=subprocess.DEVNULL, text=True, timeout=10
        ).strip()
    except (OSError, subprocess.SubprocessError):
        return "not in a git repository"


def _log_start(runtime: Runtime, folder: Path) -> None:
    """Log a short table to the terminal and all details to the log file, and write `env.yaml`."""
    cfg = runtime.cfg
    plan = runtime.plan
    plugins = list(map(load_plugin, cfg.PLUGINS))
    brief = {
        "toolkit": toolkit.__version__,
        "python": platform.python_version(),
        "torch": f"{torch.__version__} (torchvision {torchvision.__version__})",
        "device": device.describe(runtime.device),
        "processes": f"{plan.world_size}, with {runtime.threads} thread(s) each",
        "precision": runtime.precision,
        "seed": cfg.SEED,
    }
    details = {
        "command": shlex.join(sys.orig_argv),
        "working directory": os.getcwd(),
        "host": platform.node(),
        "platform": platform.platform(),
        "slurm job": os.environ.get("SLURM_JOB_ID", "none"),
        "rank": plan.rank,
        "world size": plan.world_size,
        **device.software(runtime.device),
        "code": _code_state() if comm.is_main_process() else "see rank 0",
        "plugins": source_digests(plugins),
    }
    logger.info("%s", tabulate(brief.items(), disable_numparse=True))
    logger.info("Started:\n%s%s", yaml_text.dump(details), torch.__config__.show(), extra=FILE_ONLY)
    for path in edited_since_import(plugins):
        log_caveat(
            "%s was edited after it was imported, and its old code runs. Restart Python.", path
        )
    if text := unused_allocation(plan.world_size, plan.world_size // comm.get_local_size()):
        log_caveat("%s", text)
    if source := source_of(cfg):
        logger.info("Config file %s:\n%s", *source, extra=FILE_ONLY)
    logger.info("Merged config:\n%s", cfg.dump(), extra=FILE_ONLY)
    if comm.is_main_process():
        file_io.write_text(folder / ENVIRONMENT, yaml_text.dump(brief | details))


def log_sizes(*groups: Datasets) -> None:
    parts = []
    for datasets in groups:
        for name, dataset in datasets.items():
            if dataset is not None:
                size = index_of(dataset).size
                parts.append(f"{name} of unknown size" if size is None else f"{name} {size:,}")
    logger.info("Data: %s", ", ".join(parts) or "none")


def describe_model(task: Task) -> str:
    """Return a line with the model's parameter count, and its MACs if there are example inputs."""
    parameters = list(task.model.parameters())
    total = sum(p.numel() for p in parameters)
    trained = sum(p.numel() for p in parameters if p.requires_grad)
    name = reads.peek(task.cfg.MODEL, "NAME") or type(task.model).__name__
    text = f"Model {name}: {total:,} parameters"
    if trained != total:
        text += f" ({trained:,} trained)"
    with seeding.isolated_rng():
        try:
            if parameters and (inputs := task.example_inputs()) is not None:
                macs = count_macs(task.model, to_device(inputs, parameters[0].device))
                text += f", {macs / 1e6:,.2f} M MACs per sample"
        except Exception as error:  # A failure to count must not end the run.
            logger.info("MACs were not counted: %r", error, extra=FILE_ONLY)
    return text


def unread_keys(cfg: CfgNode) -> list[str]:
    """Return the keys that were set and that no rank has read. All ranks must call this."""
    return reads.unread(cfg, set(comm.all_gather_items(reads.read_so_far(cfg))))


def unread_after_first_step(task: Task) -> list[str]:
    """Return the unread keys, except those that a plugin may still read.

    A plugin may read a key only when it samples or evaluates, much later. So if the plugin's code
    looks up a key's name anywhere, the warning for that key waits until the run ends.
    """
    keys = unread_keys(task.cfg)
    if not keys:
        return []
    packages = {kind.__module__.partition(".")[0] for kind in type(task).__mro__}
    own = (packages & sys.modules.keys()) - {"toolkit", "torch", "builtins"}
    modules = [sys.modules[name] for name in own]
    modules += map(load_plugin, task.cfg.PLUGINS)
    awaited = names_looked_up(modules)
    return [key for key in keys if key.rpartition(".")[2] not in awaited]


def warn_of_unread(cfg: CfgNode, keys: list[str]) -> None:
    if keys:
        logger.warning(
            "Nothing has read %s, so setting that has no effect with the task %s and this config. "
            "Remove it, or check what it needs.",
            ", ".join(keys),
            cfg.TASK.NAME,
        )
