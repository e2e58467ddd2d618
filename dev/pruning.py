"""Compare `toolkit sweep --prune` with the full sweep, on a search of 64 trials.

A pruned trial has the bits of the unpruned one, so pruning is replayed from the full sweep's
curves. The full sweep's winner and pruning's pick are then repeated with other seeds. With
`--real`, the search is also run with `--prune`, which must agree with the replay.

    python -m dev.pruning studies/prune_fashion_mnist --real
    python -m dev.pruning studies/prune_cifar10 --data DIR
    python -m dev.pruning language/sweeps/prune_shakespeare --data DIR
"""

import argparse
import math
import random
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch

from toolkit.runs import RunFolder, read_rows

RUNGS = (1 / 16, 1 / 8, 1 / 4, 1 / 2)
SEEDS = "1,2,3,4"
HALVES = 1000


class Trial(NamedTuple):
    """The validation scores at each rung and in the result, signed so that higher is better."""

    at_rungs: list[float]
    final: float


def read_trials(root: Path) -> dict[str, Trial]:
    """Read a sweep. A trial scores minus infinity from the point at which it diverged."""
    folders = [RunFolder(path.parent) for path in sorted(root.glob("*/status.json"))]
    facts = next(folder.reported() for folder in folders if folder.is_finished())
    dataset, metric = next(iter(facts["results"])), facts["metric"]

    def signed(value: float | None) -> float:
        if value is None:
            return -math.inf
        return -value if facts["lower_is_better"][metric] else value

    trials = {}
    for folder in folders:
        curve = {r["iteration"] + 1: r.get(f"{dataset}/{metric}") for r in read_rows(folder.path)}
        steps = folder.status()["max_iter"]
        trials[folder.path.name] = Trial(
            [signed(curve.get(math.ceil(steps * share))) for share in RUNGS],
            signed(folder.results().get(dataset, {}).get(metric)),
        )
    return trials


def replay(trials: dict[str, Trial]) -> list[list[str]]:
    """Return the trials that are alive at the start, and after each rung."""
    stages = [sorted(trials)]
    for rung in range(len(RUNGS)):
        ranked = sorted((-trials[name].at_rungs[rung], name) for name in stages[-1])
        stages.append([name for _, name in ranked[: math.ceil(len(ranked) / 2)]])
    return stages


def winner_and_pick(trials: dict[str, Trial]) -> tuple[str, str]:
    def final(name: str) -> float:
        return trials[name].final

    return max(trials, key=final), max(replay(trials)[-1], key=final)


def sweep(config: str | Path, folder: Path, *words: str) -> dict[str, Trial]:
    command = [sys.executable, "-m", "toolkit", "sweep", "--config-file", str(config), *words]
    status = subprocess.run([*command, "OUTPUT_DIR", str(folder)], stdout=sys.stderr).returncode
    if status > 1:  # With 1, some trials diverged, which is a part of the search.
        sys.exit(status)
    return read_trials(folder)


def check_real(root: Path, stages: list[list[str]]) -> None:
    """Check the steps that each pruned trial took, and the survivors' bits."""
    for share, alive, after in zip(RUNGS, stages, stages[1:], strict=False):
        for name in set(alive) - set(after):
            status = RunFolder(root / "pruned" / name).status()
            is_on_time = status["steps_saved"] == math.ceil(share * status["max_iter"])
            assert status["state"] == "failed" or (status["state"] == "pruned" and is_on_time), name
    for name in stages[-1]:
        one, other = (torch.load(root / k / name / "model_final.pth") for k in ("full", "pruned"))
        torch.testing.assert_close(one["model"], other["model"], rtol=0, atol=0)
    print(
        "The real --prune ended each trial where the replay did, and its survivors have the bits."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("search", help="a sweep file that validates at every rung")
    parser.add_argument("--data", help="DATASETS.ROOT")
    parser.add_argument("--output", type=Path, default=Path("output/pruning"))
    parser.add_argument("--real", action="store_true", help="also run the search with --prune")
    args = parser.parse_args()
    root = args.output / Path(args.search).name
    shared = ["DATASETS.ROOT", args.data] if args.data else []

    trials = sweep(args.search, root / "full", *shared)
    stages, (winner, pick) = replay(trials), winner_and_pick(trials)
    lengths = [end - start for start, end in zip((0, *RUNGS), (*RUNGS, 1), strict=True)]
    steps = sum(len(alive) * length for alive, length in zip(stages, lengths, strict=True))
    finals = sorted((trial.final for trial in trials.values()), reverse=True)
    print(f"{len(trials)} trials, with the median {statistics.median(finals):.4f}.")
    print(f"Pruning takes {steps / len(trials):.2%} of the steps.")
    print(f"The winner passes {sum(winner in alive for alive in stages[1:])} of 4 rungs.")
    noise = {}
    for name in dict.fromkeys([winner, pick]):
        repeats = sweep(root / "full" / name / "config.yaml", root / "seeds" / name, "SEED", SEEDS)
        scores = [trial.final for trial in repeats.values()]
        noise[name], final = statistics.stdev(scores), trials[name].final
        print(
            f"{'Pick' if name == pick else 'Winner'}: {name} scores {final:.4f}, in place "
            f"{finals.index(final) + 1}; other seeds: {statistics.fmean(scores):.4f} ± "
            f"{noise[name]:.4f}."
        )

    # One search is one sample, so the replay is repeated on random halves of the trials.
    rng, gaps = random.Random(0), []
    for _ in range(HALVES):
        best, found = winner_and_pick(dict(rng.sample(sorted(trials.items()), len(trials) // 2)))
        gaps.append(trials[best].final - trials[found].final)
    missed = statistics.fmean(gap > 0 for gap in gaps)
    clearly = statistics.fmean(gap > noise[winner] for gap in gaps)
    print(
        f"In {HALVES} random halves, pruning misses the winner in {missed:.0%}, and by more than "
        f"its deviation over seeds in {clearly:.0%}. The largest gap is {max(gaps):.4f}."
    )
    if args.real:
        sweep(args.search, root / "pruned", "--prune", *shared)
        check_real(root, stages)


if __name__ == "__main__":
    main()
