"""Finding the checkpoint to resume from, and checking what has changed since it was written."""

import dataclasses
import logging
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from toolkit.checkpoint.checkpointer import BEST, Checkpointer
from toolkit.checkpoint.files import open_checkpoint
from toolkit.config import CfgNode
from toolkit.config.keys import shorten
from toolkit.config.section import default_of, flatten, walk
from toolkit.runs import RunFolder
from toolkit.runs.metrics import METRICS
from toolkit.utils import UserError, comm
from toolkit.utils.file_io import atomic_write, is_url

logger = logging.getLogger(__name__)

_FREE_ARGUMENT = re.compile(
    r"(.*\.)?(ARGS|GROUPS\.\d+)\.(lr|weight_decay|(\w+_)?period)", re.IGNORECASE
)


@dataclasses.dataclass
class ResumePoint:
    """The checkpoint that a run continues. `branched` means that it came from `resume_from`."""

    path: str
    state: dict[str, Any]
    branched: bool = False


def find_resume_point(
    checkpointer: Checkpointer, resume: bool, resume_from: str | None
) -> ResumePoint | None:
    """Return the checkpoint to continue from, or None for a new run.

    Rank 0 chooses, so that all ranks agree even if they see the folder at different moments.
    """
    chosen: list[ResumePoint] = []

    def choose() -> tuple[str, bool] | None:
        RunFolder(checkpointer.folder).refuse_if_occupied(resume)
        if resume and (newest := checkpointer.load_newest(or_best=True)):
            chosen.append(ResumePoint(str(newest[0]), newest[1]))
        elif resume_from:
            chosen.append(ResumePoint(resume_from, checkpointer.read(resume_from), branched=True))
        return (chosen[0].path, chosen[0].branched) if chosen else None

    found = comm.decided_by_main(choose)
    if found is None:
        return None
    path, branched = found
    state = chosen[0].state if chosen else checkpointer.read(path, verified=True)
    start = ResumePoint(path, state, branched)
    if "trainer" not in start.state:
        raise UserError(
            f"{start.path} holds weights but no training state. Use it as MODEL.WEIGHTS."
        )
    return start


def config_changes(saved: Mapping[str, Any], cfg: CfgNode) -> dict[str, str]:
    """Describe each key in which `cfg` differs from a saved config.

    Raises:
        UserError: if one of those keys may not change when a run is resumed.
    """
    free: list[str] = []
    absent: dict[str, Any] = {}
    for path, section, name, key in walk(cfg):
        free += [path] if key.may_change else []
        # A key that was added after the save counts as having had its default.
        if not _has(saved, path):
            absent |= flatten({path: default_of(section, name)})
    old, new = absent | flatten(saved), flatten(cfg)
    old["RULES"] = new["RULES"]  # A stored run keeps its rules, whatever the config says.
    if cfg.SEED == -1:  # -1 matches whichever seed the run drew.
        old["SEED"] = -1
    if cfg.SOLVER.AMP.ENABLED == "auto":  # Likewise, `auto` matches the run's choice.
        old["SOLVER.AMP.ENABLED"] = "auto"
    changes, refused = {}, []
    for path in old | new:
        before, after = old.get(path, _UNSET), new.get(path, _UNSET)
        if before == after or (path.endswith("NAME") and str(before).lower() == str(after).lower()):
            continue
        changes[path] = f"{shorten(before)} -> {shorten(after)}"
        allowed = any(path == key or path.startswith(f"{key}.") for key in free)
        if not (allowed or _FREE_ARGUMENT.fullmatch(path) or _are_paths(before, after)):
            refused.append(f"  {path}: {changes[path]}")
    if refused:
        raise UserError(
            "\n".join(["These keys cannot change when a run is resumed:", *refused])
            + "\nRestore them, or start a new run with another OUTPUT_DIR (and MODEL.WEIGHTS, to "
            "keep the weights)."
        )
    return changes


class _Unset:
    def __repr__(self) -> str:
        return "(not set)"


_UNSET = _Unset()


def _has(tree: Any, path: str) -> bool:
    for part in path.split("."):
        if not isinstance(tree, Mapping) or part not in tree:
            return False
        tree = tree[part]
    return True


def _are_paths(before: Any, after: Any) -> bool:
    if isinstance(before, list) and isinstance(after, list):
        return len(before) == len(after) and all(map(_are_paths, before, after))
    return all(isinstance(v, str) and (os.path.isabs(v) or is_url(v)) for v in (before, after))


def report_differences(earlier: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Warn about each change, such as a new device, that keeps a resume from being bit-exact."""
    for name in earlier.keys() & now.keys():
        if earlier[name] != now[name]:
            logger.warning(
                "The %s changed from %s to %s. The run goes on from the same step, but will not "
                "match an unbroken one bit for bit.",
                name,
                earlier[name],
                now[name],
            )


def adopt_history(start: ResumePoint, folder: Path, best_step: int | None) -> bool:
    """Copy the parent run's metrics into a branch, and its best weights if they still exist.

    Returns:
        Whether the weights of `best_step` were found.
    """
    if is_url(start.path):
        return False
    parent = Path(start.path).expanduser().parent
    names = [METRICS] if (parent / METRICS).exists() else []
    if best_step is not None and (parent / BEST).exists():
        names += [BEST] if open_checkpoint(parent / BEST)["iteration"] == best_step else []
    for name in names:
        with (parent / name).open("rb") as old, atomic_write(folder / name) as new:
            shutil.copyfileobj(old, new)
    return BEST in names
