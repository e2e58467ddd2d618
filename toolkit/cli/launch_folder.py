"""The folder `OUTPUT_DIR/launch`, where `submit` and `sweep` keep what a later run needs."""

import re
from pathlib import Path

from toolkit.config import CfgNode
from toolkit.runs import RunFolder
from toolkit.utils import credentials, digest, file_io, signals

TAIL = 16_000  # how much of the end of a run's output is searched for its error


def frozen_config_path(folder: Path, cfg: CfgNode) -> Path:
    """Return the path for a saved copy of `cfg`, which has a digest of the config in its name.

    A later command with another config therefore cannot change what a queued job will read.
    """
    name = digest(cfg.dump())[:12]
    return folder / f"launch/config-{name}.yaml"


def freeze_config(folder: Path, cfg: CfgNode) -> Path:
    path = frozen_config_path(folder, cfg)
    RunFolder(folder).create()
    credentials.pass_on(cfg)
    file_io.write_text(path, cfg.dump())
    return path


def explain_exit(status: int, output: str) -> str:
    """Say why a `toolkit train` process failed, from its exit status and its last output."""
    output = re.sub(r"(?m)^(srun|slurmstepd\S*): .*\n?", "", output)
    last = re.match(r"(?ms).*^(error: |Traceback \(most recent call last\):)(.*)", output)
    if status < 0 or not last:
        # srun, like a shell, reports a signal as 128 plus its number.
        return f"It {signals.describe_exit(128 - status if 128 < status < 160 else status)}."
    # The indented lines of a traceback are its frames.
    text = last[2] if last[1] == "error: " else re.sub(r"(?m)^ .*\n?", "", last[2])
    return text.strip()[:1000] or last[1]
