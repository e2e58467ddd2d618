"""What a run records about where and how it was started."""

import logging
import os
import platform
import shlex
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
import torchvision
from tabulate import tabulate

import toolkit
from toolkit.config import CfgNode, yaml_text
from toolkit.config.merging import source_of
from toolkit.config.plugins import edited_since_import, load_plugin, source_digests
from toolkit.engine.runtime import Runtime
from toolkit.launch import unused_allocation
from toolkit.utils import comm
from toolkit.utils import device as devices
from toolkit.utils.errors import CAVEAT
from toolkit.utils.file_io import write_text

from .log import FILE_ONLY

logger = logging.getLogger(__name__)


def circumstances(cfg: CfgNode, runtime: Runtime, dataset: Any, trainer: type) -> dict[str, Any]:
    """Return what affects a run's exact results besides its config. Warnings quote the keys."""
    facts = {
        "process count": runtime.plan.world_size,
        "thread count": runtime.threads,
        "number of accumulation steps": runtime.plan.accumulation_steps,
        "device": devices.describe(runtime.device),
        "precision": runtime.precision,
        "torch version": str(torch.__version__),
        "toolkit version": toolkit.__version__,
        "training set's size": len(dataset) if hasattr(dataset, "__len__") else None,
    }
    modules = [load_plugin(plugin) for plugin in cfg.PLUGINS]
    modules += (
        [] if trainer.__module__.startswith("toolkit.") else [sys.modules[trainer.__module__]]
    )
    return facts | {f"code of the plugin {k}": v for k, v in source_digests(modules).items()}


def _code_state() -> str:
    """Return the working directory's git commit, marked as dirty if files have changed since."""
    command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=12"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return "not in a git repository"
    return result.stdout.strip()


def log_start(cfg: CfgNode, runtime: Runtime, folder: Path) -> None:
    """Log a short table to the terminal and all details to the log file, and write `env.yaml`."""
    plan = runtime.plan
    brief = {
        "toolkit": toolkit.__version__,
        "python": platform.python_version(),
        "torch": f"{torch.__version__} (torchvision {torchvision.__version__})",
        "device": devices.describe(runtime.device),
        "processes": f"{plan.world_size}, with {runtime.threads} thread(s) each",
        "precision": runtime.precision,
        "seed": cfg.SEED,
    }
    details = {
        "command": shlex.join(sys.orig_argv),
        "working directory": os.getcwd(),
        "host": socket.gethostname(),
        "platform": platform.platform(),
        "slurm job": os.environ.get("SLURM_JOB_ID", "none"),
        "rank": plan.rank,
        "world size": plan.world_size,
        **devices.software(runtime.device),
        "code": _code_state() if comm.is_main_process() else "see rank 0",
        "plugins": source_digests([load_plugin(plugin) for plugin in cfg.PLUGINS]),
    }
    logger.info("%s", tabulate(brief.items(), disable_numparse=True))
    logger.info("Started:\n%s%s", yaml_text.dump(details), torch.__config__.show(), extra=FILE_ONLY)
    for path in edited_since_import([load_plugin(plugin) for plugin in cfg.PLUGINS]):
        text = "%s was edited after it was imported, and its old code runs. Restart Python."
        logger.warning(text, path, extra=CAVEAT)
    if text := unused_allocation(plan.world_size, plan.world_size // comm.get_local_size()):
        logger.warning("%s", text, extra=CAVEAT)
    if source := source_of(cfg):
        logger.info("Config file %s:\n%s", *source, extra=FILE_ONLY)
    logger.info("Merged config:\n%s", cfg.dump(), extra=FILE_ONLY)
    if comm.is_main_process():
        write_text(folder / "env.yaml", yaml_text.dump(brief | details))
