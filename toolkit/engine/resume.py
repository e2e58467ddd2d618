"""Finding the checkpoint to resume from, and checking what has changed since it was written."""

import dataclasses
import filecmp
import logging
import os
import re
import shutil
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from toolkit.checkpoint.checkpointer import Checkpointer
from toolkit.checkpoint.files import open_checkpoint
from toolkit.config import CfgNode, get_cfg
from toolkit.config.keys import shorten
from toolkit.config.section import default_of, flatten, to_plain, walk
from toolkit.runs import RunFolder, weights_path
from toolkit.runs.folder import BEST, FINAL
from toolkit.runs.metrics import METRICS
from toolkit.utils import UserError, comm, credentials
from toolkit.utils.file_io import atomic_write, is_url

from .log import PLUGIN_CODE
from .weights import Checkpoint

logger = logging.getLogger(__name__)

# If a hook changed the weights after training, the final checkpoint names under this key the file
# that has the last step's weights.
CONTINUE_FROM = "continue_from"

_RATE = r"(.*\.)?(ARGS|GROUPS\.\d+)\.(lr|weight_decay)"
_PERIOD = r"(.*\.)?(ARGS|GROUPS\.\d+)\.(\w+_)?period"
# These may change on resume, besides the keys that are defined with `may_change`.
_FREE = re.compile(rf"{_RATE}|{_PERIOD}|DATASETS\.TEST(\..*)?", re.IGNORECASE)
# These may change too, but would have given a finished run other weights.
_TRAINING = re.compile(
    rf"{_RATE}|{_PERIOD}|TEST\.PATIENCE"
    r"|SOLVER\.(BASE_LR|WEIGHT_DECAY|MAX_ITER|MAX_EPOCHS|ACCUMULATION_STEPS)",
    re.IGNORECASE,
)
_NOT_SET = "(not set)"
_CHOOSING = ("TEST.EVAL_PERIOD", "TEST.EVAL_START")
_NEW_RUN = "start a new run with another OUTPUT_DIR (and MODEL.WEIGHTS, to keep the weights)"


@dataclasses.dataclass
class ResumePoint:
    """Where a run continues.

    Attributes:
        path: the checkpoint with the training state.
        branched: whether it is another run's, given as `resume_from`.
        ended: whether the folder's run had taken its last step.
    """

    path: str
    branched: bool = False
    ended: bool = False


def find_resume_point(
    checkpointer: Checkpointer, resume: bool, resume_from: str | None
) -> tuple[ResumePoint, Checkpoint] | tuple[None, None]:
    """Return where to continue and that checkpoint, or two Nones for a new run.

    Rank 0 chooses, so that all ranks agree even if they see the folder at different moments.
    """
    states: list[dict[str, Any]] = []

    def choose() -> ResumePoint | None:
        RunFolder(checkpointer.folder).refuse_if_occupied(resume)
        newest = checkpointer.load_newest(or_best=True) if resume else None
        if newest:
            path, state = newest
            point = ResumePoint(str(path), ended=path.name == FINAL)
        elif resume_from:
            point = ResumePoint(weights_path(resume_from), branched=True)
            state = checkpointer.read(point.path)
        else:
            return None
        if CONTINUE_FROM in state:
            point.path = os.path.join(os.path.dirname(point.path), Path(state[CONTINUE_FROM]).name)
            state = checkpointer.read(point.path)
        if "trainer" not in state:
            raise UserError(
                f"{point.path} holds weights but no training state. Use it as MODEL.WEIGHTS."
            )
        states.append(state)
        return point

    point = comm.decided_by_main(choose)
    if point is None:
        return None, None
    state = states[0] if states else checkpointer.read(point.path, verified=True)
    return point, Checkpoint(point.path, state)


def config_changes(saved: Mapping[str, Any], cfg: CfgNode) -> dict[str, str]:
    """Describe each key in which `cfg` differs from a saved config.

    Raises:
        UserError: if one of those keys may not change when a run is resumed.
    """
    free, old = [], flatten(credentials.hide_all(saved))
    for path, section, name, key in walk(cfg):
        if key.may_change and path != "MODEL.WEIGHTS":
            free.append(f"{path}.")
        # A key that was added after the save counts as having had its default.
        if not _has(saved, path):
            old |= flatten({path: default_of(section, name)})
    new = flatten(credentials.hide_all(to_plain(cfg)))
    # These two values match whatever the run chose.
    for path, undecided in ("SEED", -1), ("SOLVER.AMP.ENABLED", "auto"):
        if new[path] == undecided:
            old[path] = undecided
    changes, refused = {}, []
    for path in old | new:
        before, after = old.get(path, _NOT_SET), new.get(path, _NOT_SET)
        if before == after or (path.endswith("NAME") and str(before).lower() == str(after).lower()):
            continue
        changes[path] = f"{shorten(before)} -> {shorten(after)}"
        is_free = f"{path}.".startswith(tuple(free)) or _FREE.fullmatch(path)
        # A run that has begun no longer needs the weights that it began with.
        is_dropped = path == "MODEL.WEIGHTS" and not after
        is_new_token = credentials.has_mark(before) and not is_url(before)
        if not (is_free or is_dropped or is_new_token or _has_moved(path, before, after)):
            refused.append(path)
    _refuse("These keys cannot change when a run is resumed", changes, refused, "or")
    return changes


def refuse_new_training(changes: Mapping[str, str], validates: bool) -> None:
    """Refuse the changes that would only have had an effect if the run had steps left."""
    late = [key for key in changes if _TRAINING.fullmatch(key) or (validates and key in _CHOOSING)]
    problem = "The run has taken its last step, so its results would not be those of these settings"
    _refuse(problem, changes, late, "make the run longer, or")


def refuse_new_plugins(
    changes: Mapping[str, str], earlier: Mapping[str, Any], now: Mapping[str, Any]
) -> None:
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
    _refuse(problem, found, found, "score the weights with --eval-only, or")


def _refuse(problem: str, changes: Mapping[str, str], keys: Collection[str], other: str) -> None:
    if keys:
        lines = "".join(f"\n  {key}: {changes[key]}" for key in keys)
        raise UserError(f"{problem}:{lines}\nRestore them, {other} {_NEW_RUN}.")


def _has(tree: Any, path: str) -> bool:
    for part in path.split("."):
        if not isinstance(tree, Mapping) or part not in tree:
            return False
        tree = tree[part]
    return True


def _has_moved(key: str, before: Any, after: Any) -> bool:
    """Return whether two values may be the old and the new place of the same files."""
    if isinstance(before, list) and isinstance(after, list):
        pairs = zip(before, after, strict=False)
        return len(before) == len(after) and all(_has_moved(key, *pair) for pair in pairs)
    if not all(isinstance(v, str) and (os.path.isabs(v) or is_url(v)) for v in (before, after)):
        return False
    if key.startswith("DATASETS."):  # The samples themselves are compared with the run's record.
        return True
    if is_url(before) and is_url(after):
        return urlsplit(before).path == urlsplit(after).path
    before, after = weights_path(before), weights_path(after)
    return not (os.path.isfile(before) and os.path.isfile(after)) or filecmp.cmp(before, after)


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


def adopt_history(parent_checkpoint: str, folder: Path, best_step: int | None) -> bool:
    """Copy the parent run's metrics into a branch, and its best weights if they still exist.

    Returns:
        Whether the weights of `best_step` were found.
    """
    if is_url(parent_checkpoint):
        return False
    parent = Path(parent_checkpoint).expanduser().parent
    names = [METRICS] if (parent / METRICS).exists() else []
    if (parent / BEST).exists() and open_checkpoint(parent / BEST)["iteration"] == best_step:
        names.append(BEST)
    for name in names:
        with (parent / name).open("rb") as old, atomic_write(folder / name) as new:
            shutil.copyfileobj(old, new)
    return BEST in names
