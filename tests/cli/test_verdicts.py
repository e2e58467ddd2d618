"""The statistics of `--baseline`, in seeded simulations, and the decisions of `--prune`."""

from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from toolkit.cli.study.baseline import set_baseline
from toolkit.cli.study.runs import Run
from toolkit.cli.study.table import build_table
from toolkit.cli.study.trials import Trial, losers
from toolkit.cli.study.verdicts import judge, t_bound
from toolkit.runs import RunFolder


@pytest.mark.parametrize("freedom", [1, 2, 9, 200, 5000])
@pytest.mark.parametrize("level", [0.95, 0.9995])
def test_students_quantiles(level, freedom):
    assert t_bound(level, freedom) == pytest.approx(stats.t.ppf((1 + level) / 2, freedom), rel=1e-3)


def names_a_winner(accuracies, size):
    runs = []
    for (row, seed), accuracy in np.ndenumerate(accuracies):
        runs.append(Run(Path(), {"ROW": row, "SEED": seed}, {}, "finished", {}))
        runs[-1].add_results("val", {"accuracy": float(accuracy), "num_samples": size})
    table = build_table(runs)
    set_baseline(table, ["ROW=0"])
    return any("cannot" not in row.differences["val/accuracy"].verdict for row in table.groups[1:])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "seeds", "size", "studies"),
    [(2, 3, 10**6, 2000), (2, 10, 10**6, 2000), (16, 4, 10**6, 800), (16, 3, 23, 400)],
)
def test_equal_configs_rarely_give_a_winner(rows, seeds, size, studies):
    scores = np.random.default_rng(0).binomial(size, 0.9, (studies, rows, seeds)) / size
    assert np.mean([names_a_winner(study, size) for study in scores]) <= 0.05


def test_the_seeds_that_it_asks_for_would_mostly_do():
    observed = [0.0, 0.03, -0.005, 0.015]
    needed = judge(observed, 3, False, 4).seeds_needed
    rng, truth = np.random.default_rng(0), (np.mean(observed), np.std(observed, ddof=1))

    def share_that_tell(seeds):
        studies = rng.normal(*truth, (300, seeds)).tolist()
        return np.mean([judge(each, 3, False, seeds).verdict == "better" for each in studies])

    assert share_that_tell(needed) > 0.75 > share_that_tell(needed // 2)


def test_settings_are_pruned_by_their_mean_and_failures_lose(tmp_path):
    scores = {"lucky": [0.9, 0.1], "a": [0.6, 0.6], "b": [0.6, 0.6], "c": [0.6, 0.6]}
    scores |= {"diverged": [1.0, float("nan")], "best": [0.7, 0.7]}
    trials = [Trial(None, tmp_path / "never_scored", "failed", {})]
    for setting, values in scores.items():
        for seed, value in enumerate(values):
            trials.append(Trial(None, tmp_path / f"{setting}{seed}", setting, {}))
            RunFolder(trials[-1].folder).record_stop("25%", {"score": value})
    assert losers(trials, "25%") == {"failed", "diverged", "lucky"}
    assert losers(trials[:0:-1], "25%") == {"diverged", "lucky", "c"}
    assert losers(trials[:1], "25%") == {"failed"}
