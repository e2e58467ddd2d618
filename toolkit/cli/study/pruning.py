"""Successive halving: at each rung, the worse half of a sweep's settings is stopped for good."""

import collections
import math
import statistics
from collections.abc import Sequence

from toolkit.data import holds_out
from toolkit.runs import RunFolder
from toolkit.utils import UserError

from .trials import Trial

# Each rung is twice as far as the last and has half its trials. With all four, a sweep takes 3/16
# of its steps. Scores from still earlier in a run say too little.
_RUNGS = ("6.25%", "12.5%", "25%", "50%")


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
    scores = collections.defaultdict(list)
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
