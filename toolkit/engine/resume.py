"""Finding the checkpoint to resume from, and checking what has changed since it was written."""

import filecmp
import os
import re
import shutil
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from toolkit.checkpoint.archive import checksum
from toolkit.checkpoint.checkpointer import Checkpointer
from toolkit.checkpoint.files import Checkpoint, open_checkpoint, weight_files
from toolkit.checkpoint.migrations import is_late_answer, setting_at
from toolkit.config import CfgNode, get_cfg
from toolkit.config.keys import shorten
from toolkit.config.section import flatten, to_plain, walk
from toolkit.runs.folder import BEST, FINAL, RunFolder, weights_path
from toolkit.runs.metrics import METRICS
from toolkit.utils import CheckpointState, State, UserError, comm, credentials, logger
from toolkit.utils.file_io import atomic_write, is_url

from .log import PLUGIN_CODE
from .weights import checkpoint_reader

STARTING_FILES = "starting files"

Changes = dict[str, str]  # For each config key, a description of its change.

# These values match whatever the run chose.
_AS_THE_RUN_CHOSE = ("SEED", -1), ("SOLVER.AMP.ENABLED", "auto")
_RATE_OR_PERIOD = r"(.*\.)?(ARGS|GROUPS\.\d+)\.(lr|weight_decay|(\w+_)?period)"
# These may change on resume, besides the keys that are defined with `may_change`.
_FREE = re.compile(rf"{_RATE_OR_PERIOD}|DATASETS\.TEST(\..*)?", re.IGNORECASE)
# These may change too, but would have given a finished run other weights.
_TRAINING = re.compile(
    rf"{_RATE_OR_PERIOD}|TEST\.PATIENCE"
    r"|SOLVER\.(BASE_LR|WEIGHT_DECAY|MAX_ITER|MAX_EPOCHS|ACCUMULATION_STEPS)",
    re.IGNORECASE,
)
_NOT_SET = "(not set)"
_CHOOSING = ("TEST.EVAL_PERIOD", "TEST.EVAL_START")
_NEW_RUN = "start a new run with another OUTPUT_DIR (and MODEL.WEIGHTS, to keep the weights)"


@dataclass
class ResumePoint(Checkpoint):
    """The checkpoint with the training state from which a run continues.

    Attributes:
        branched: whether it is another run's, given as `resume_from`.
        ended: whether the folder's run had taken its last step.
    """

    branched: bool
    ended: bool


def find_resume_point(
    cfg: CfgNode, checkpointer: Checkpointer, resume: bool, resume_from: str | None
) -> ResumePoint | None:
    """Return where to continue, or None for a new run.

    Rank 0 chooses, so that all ranks agree even if they see the folder at different moments.
    """
    read = checkpoint_reader(cfg)

    def choose() -> tuple[str, bool, bool] | None:
        RunFolder.of(cfg).refuse_if_occupied(resume)
        newest = checkpointer.find_newest(read) if resume else None
        if not (newest or resume_from):
            return None
        path = weights_path(newest or str(resume_from))
        if name := read(path).get("continue_from"):
            path = os.path.join(os.path.dirname(path), Path(name).name)
        if "trainer" not in read(path):
            raise UserError(f"{path} holds weights but no training state. Use it as MODEL.WEIGHTS.")
        return path, not newest, newest == checkpointer.folder / FINAL

    if chosen := comm.decided_by_main(choose):
        path, branched, ended = chosen
        return ResumePoint(path, read(path), branched, ended)
    return None


def config_changes(checkpoint: CheckpointState, cfg: CfgNode) -> Changes:
    """Describe each key in which `cfg` differs from a checkpoint's config.

    Raises:
        UserError: if one of those keys may not change when a run is resumed.
    """
    saved = checkpoint["config"]
    free = []
    old = flatten(credentials.hide_all(saved))
    for path, _, _, key in walk(cfg):
        if key.may_change and path != "MODEL.WEIGHTS":
            free.append(f"{path}.")
        # A key that was added after the save counts as having had its default.
        if path not in old and setting_at(saved, path) is None:
            old |= flatten({path: key.default})
    new = flatten(credentials.hide_all(to_plain(cfg)))
    changes = {}
    refused = {}
    for path in old | new:
        before = old.get(path, _NOT_SET)
        after = new.get(path, _NOT_SET)
        is_respelt = path.endswith("NAME") and str(before).lower() == str(after).lower()
        if before == after or is_respelt or (path, after) in _AS_THE_RUN_CHOSE:
            continue
        changes[path] = f"{shorten(before)} -> {shorten(after)}"
        is_free = f"{path}.".startswith(tuple(free)) or _FREE.fullmatch(path)
        # A run that has begun no longer needs the weights that it began with.
        is_dropped = path == "MODEL.WEIGHTS" and not after
        is_new_token = credentials.has_mark(before) and not is_url(before)
        is_allowed = is_free or is_dropped or is_new_token or _has_moved(path, before, after)
        if not (is_allowed or is_late_answer(checkpoint, path, after)):
            refused[path] = changes[path]
    _refuse("These keys cannot change when a run is resumed", refused, "or")
    return changes


def starting_files(cfg: CfgNode, earlier: State) -> dict[str, list[int]]:
    """Return the checksums of the files that the model and the task were first built from.

    Args:
        cfg: the config, whose keys under `MODEL` and `TASK` name the files.
        earlier: the environment in the run's checkpoint, or `{}` for a new run.

    Raises:
        UserError: if one of those keys now names a file with other contents.
    """
    now = {}
    for key, value in flatten(cfg).items():
        if key.startswith(("MODEL.", "TASK.")) and os.path.isabs(str(value)):
            with suppress(OSError):  # It may be a folder, or no longer be needed.
                now[key] = list(map(checksum, weight_files(value)))
    first: dict[str, list[int]] = earlier.get(STARTING_FILES, now)
    replaced = {key: "replaced" for key in now if first.get(key, now[key]) != now[key]}
    cure = 'set MODEL.WEIGHTS "" to go on without it, or' if "MODEL.WEIGHTS" in replaced else "or"
    _refuse("The run began with other contents in the files of these keys", replaced, cure)
    return first


def refuse_new_training(changes: Changes, validates: bool) -> None:
    """Refuse the changes that would only have had an effect if the run had steps left."""
    late = {
        key: changes[key]
        for key in changes
        if _TRAINING.fullmatch(key) or (validates and key in _CHOOSING)
    }
    problem = "The run has taken its last step, so its results would not be those of these settings"
    _refuse(problem, late, "make the run longer, or")


def refuse_new_plugins(changes: Changes, earlier: State, now: State) -> None:
    """Refuse to report a finished run's weights under other code or other keys of a plugin.

    Nothing says whether those affect the training or only the evaluation.

    Args:
        changes: the result of `config_changes`.
        earlier: the environment in the run's checkpoint.
        now: the present environment.
    """
    core = tuple(f"{path}." for path, *_ in walk(get_cfg()))
    found = {key: text for key, text in changes.items() if not f"{key}.".startswith(core)}
    # An upgrade changes the code of the installed projects. The running script may hold many runs.
    if earlier["toolkit version"] == now["toolkit version"]:
        for name in sorted(earlier.keys() - {PLUGIN_CODE + Path(sys.argv[0]).name}):
            is_gone = name.startswith(PLUGIN_CODE) and earlier[name] not in now.values()
            if is_gone and (name in now or "PLUGINS" in changes):
                found[f"the {name}"] = "edited or replaced"
    problem = "The run is finished, so its weights may not be those that these changes would give"
    _refuse(problem, found, "score the weights with --eval-only, or")


def _refuse(problem: str, changes: Changes, other: str) -> None:
    if changes:
        lines = "".join(f"\n  {key}: {text}" for key, text in changes.items())
        raise UserError(f"{problem}:{lines}\nRestore them, {other} {_NEW_RUN}.")


def _has_moved(key: str, before: Any, after: Any) -> bool:
    """Return whether two values may be the old and the new place of the same files."""
    if type(before) is type(after) is list and len(before) == len(after):
        return all(_has_moved(key, *pair) for pair in zip(before, after, strict=True))
    if not all(isinstance(v, str) and (os.path.isabs(v) or is_url(v)) for v in (before, after)):
        return False
    if key.startswith("DATASETS."):  # The samples themselves are compared with the run's record.
        return True
    if is_url(before) and is_url(after):
        return urlsplit(before).path == urlsplit(after).path
    before, after = weights_path(before), weights_path(after)
    return not (os.path.isfile(before) and os.path.isfile(after)) or filecmp.cmp(before, after)


def report_differences(earlier: State, now: State) -> None:
    """Warn about each change, such as a new device, that keeps a resume from being bit-exact."""
    for name, value in now.items():
        if earlier.get(name, value) != value:
            logger.warning(
                "The %s changed from %s to %s. The run goes on from the same step, but will not "
                "match an unbroken one bit for bit.",
                name,
                earlier[name],
                value,
            )


def adopt_history(parent_checkpoint: str, folder: Path, best: State) -> State:
    """Copy the parent run's metrics into a branch, and the weights of its `best` validation.

    Returns:
        `best`, or `{}` if those weights no longer exist.
    """
    parent = Path(parent_checkpoint).expanduser().parent
    names = [METRICS] if (parent / METRICS).exists() else []
    if best:
        file = parent / BEST
        if file.exists() and open_checkpoint(file)["iteration"] == best["iteration"]:
            names.append(BEST)
        else:
            logger.warning(
                "The best weights up to %s are gone; the branch finds its own.", parent_checkpoint
            )
    for name in names:
        with open(parent / name, "rb") as old, atomic_write(folder / name) as new:
            shutil.copyfileobj(old, new)
    return best if BEST in names else {}
