"""The trials of a sweep, with their checked configs, and which of them `--prune` gives up."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from toolkit.config import CfgNode, load_config
from toolkit.config.resolving import resolve_components
from toolkit.data import holds_out
from toolkit.runs import RunFolder
from toolkit.utils import UserError, find_key

from ..preflight import changes_on_resume
from .names import trial_name
from .space import REPEATS, Setting
from .sweep_file import Sweep, as_overrides, naming_trial

# Pruning is successive halving. Each rung is twice as far as the last and has half its trials. With
# all four, a sweep takes 3/16 of its steps. Scores from still earlier in a run say too little.
_RUNGS = ("6.25%", "12.5%", "25%", "50%")


@dataclass
class Trial:
    """One run of a sweep.

    Attributes:
        folder: Where its process writes: the run's folder, or `eval` in it under --eval-only.
        setting: A name that the trial shares with its repeats over seeds and folds.
        changes: How `cfg` differs from the config of a run that is already in the folder.
    """

    cfg: CfgNode
    folder: Path
    setting: str
    changes: dict[str, str]

    @property
    def done(self) -> bool:
        """Whether the folder holds a finished run with this config."""
        return RunFolder(self.folder).is_finished() and not self.changes


def build_trials(sweep: Sweep, eval_only: bool = False) -> list[Trial]:
    """Make the trials, in sibling folders. Raise at the first that `toolkit train` would refuse.

    With `eval_only`, there is a trial for each run that is finished.
    """
    base = load_config(sweep.config, ["PLUGINS", sweep.plugins])
    # By default, avoid the config's own OUTPUT_DIR, which a plain run of the config would use.
    root = Path("output", sweep.name).absolute() if sweep.name else Path(f"{base.OUTPUT_DIR}_sweep")
    if key := find_key(sweep.fixed, "OUTPUT_DIR"):
        root = RunFolder.of(merged(base, {key: sweep.fixed[key]})).path
    trials = {}
    for setting in sweep.settings():
        if find_key(setting, "OUTPUT_DIR"):
            raise UserError("OUTPUT_DIR cannot vary: each trial gets a folder inside it.")
        folder = root / trial_name(setting)
        if folder in trials:
            raise UserError(f"The trial {folder.name} comes twice. Remove the repeated value.")
        shared = trial_name({key: setting[key] for key in setting if key.upper() not in REPEATS})
        with naming_trial(setting):
            cfg = resolve_components(merged(base, sweep.fixed, setting, {"OUTPUT_DIR": folder}))
            if not eval_only:
                trials[folder] = Trial(cfg, folder, shared, changes_on_resume(cfg))
            elif RunFolder(folder).is_finished():
                trials[folder] = Trial(cfg, folder / "eval", shared, {})
    if not trials:
        raise UserError(
            f"There is no finished trial such as {folder} to score. Vary the same keys as the "
            "sweep did, and write several test sets as one list: [A, B]."
        )
    return list(trials.values())


def merged(base: CfgNode, *layers: Setting) -> CfgNode:
    cfg = base.clone()
    cfg.defrost()
    cfg.merge_from_list(as_overrides(*layers))
    return cfg


def choose_rungs(trials: Sequence[Trial]) -> Sequence[str]:
    """Return the points at which to judge the trials: no more than would leave one setting."""
    if not all(trial.cfg.DATASETS.VAL or holds_out(trial.cfg) for trial in trials):
        raise UserError(
            "--prune needs validation data, because test scores may not choose between trials. Set "
            "DATASETS.VAL, or hold out a part of the training data with DATASETS.VAL_FRACTION."
        )
    halvings = math.ceil(math.log2(len({trial.setting for trial in trials})))
    return _RUNGS[max(len(_RUNGS) - halvings, 0) :]


def losers(trials: Sequence[Trial], rung: str) -> set[str]:
    """Return the settings to give up, by their mean validation score at `rung` over all repeats.

    The result depends only on what the trials have recorded, so it is the same whenever it is
    computed. Equal scores are ordered by name. A setting loses if one of its trials has failed or
    diverged. A trial that ended before the rung, or passed it without --prune, is not judged.
    """
    scores = defaultdict(list)
    for trial in trials:
        folder = RunFolder(trial.folder)
        facts = folder.stops().get(rung, {} if folder.is_finished() else {"score": None})
        if "score" in facts:
            scores[trial.setting].append(-math.inf if facts["score"] is None else facts["score"])
    ranked = sorted((-statistics.fmean(each), setting) for setting, each in scores.items())
    return {
        setting
        for place, (cost, setting) in enumerate(ranked)
        if place >= len(ranked) / 2 or cost == math.inf
    }
