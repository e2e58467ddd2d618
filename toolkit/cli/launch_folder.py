"""The folder `OUTPUT_DIR/launch`, where `submit` and `sweep` keep what a later run needs."""

import hashlib
import re
from pathlib import Path

from toolkit.config import CfgNode
from toolkit.runs import RunFolder
from toolkit.utils import credentials, signals
from toolkit.utils.file_io import write_text

LAUNCH = "launch"
TAIL_BYTES = 16_000  # how much of the end of a run's output is searched for its error

_ERROR_START = re.compile(r"^error: |^Traceback \(most recent call last\)", re.MULTILINE)
_SLURM_CHATTER = re.compile(r"^(srun|slurmstepd\S*): .*\n?", re.MULTILINE)


def frozen_config_path(folder: Path, cfg: CfgNode) -> Path:
    """Return the path for a saved copy of `cfg`, which has a digest of the config in its name.

    A later command with another config therefore cannot change what a queued job will read.
    """
    digest = hashlib.sha256(cfg.dump().encode(errors="backslashreplace")).hexdigest()[:12]
    return folder / LAUNCH / f"config-{digest}.yaml"


def freeze_config(folder: Path, cfg: CfgNode) -> Path:
    path = frozen_config_path(folder, cfg)
    RunFolder(folder).create()
    credentials.pass_on(cfg)
    write_text(path, cfg.dump())
    return path


def newest_frozen_config(folder: Path) -> Path | None:
    files = (folder / LAUNCH).glob("config-*.yaml")
    return max(files, key=lambda path: path.stat().st_mtime_ns, default=None)


def explain_exit(status: int, output: str) -> str:
    """Say why a `toolkit train` process failed, from its exit status and its last output."""
    output = _SLURM_CHATTER.sub("", output)
    starts = list(_ERROR_START.finditer(output))
    if status < 0 or not starts:
        # srun, like a shell, reports a signal as 128 plus its number.
        return f"It {signals.describe_exit(128 - status if 128 < status < 160 else status)}."
    first, *rest = output[starts[-1].start() :].strip().splitlines()
    if "Traceback" in first:
        return "\n".join(line for line in rest if not line.startswith(" "))[:1000] or first
    return "\n".join([first.removeprefix("error: "), *rest])[:1000]
