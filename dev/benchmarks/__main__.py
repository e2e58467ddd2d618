"""`python -m dev.benchmarks [SUITE or ROW ...]`."""

import argparse
import functools
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .targets import GPU_TARGETS


def main() -> None:
    os.environ.setdefault("BENCH_DEVICE", "cuda" if torch.cuda.is_available() else "cpu")
    from . import language, speedrun, suites, table

    groups = ["ceiling", "peers", "tuned"]

    def throughput(workload: str, folder: Path, rounds: int) -> Any:
        return suites.throughput(workload, args.against or groups, folder, rounds, args.bfloat16)

    models = ["convnet", "pooled", "pooled_norm", "resnet20", "resnet50"]
    known: dict[str, Callable[[Path, int], Any]] = {
        name: functools.partial(throughput, name) for name in models
    }
    others = ["alternatives", "jpeg", "overhead", "resume", "checkpoints", "memory"]
    known |= {name: getattr(suites, name) for name in [*others, "sharding", "determinism"]}
    known |= {"text": language.classification, "chat": language.chat, "gpt": language.gpt}
    known |= {name: functools.partial(suites.target, name) for name in GPU_TARGETS}
    known["speedrun"] = speedrun.speedrun
    known["speedrun_rehearsal"] = functools.partial(speedrun.speedrun, rehearsal=True)
    on_gpu = suites.DEVICE == "cuda"
    unfit = ["speedrun_rehearsal", *([] if on_gpu else ["resnet50", "speedrun", *GPU_TARGETS])]
    unfit += ["sharding"] if on_gpu and torch.cuda.device_count() < 2 else []
    parser = argparse.ArgumentParser(
        prog="python -m dev.benchmarks", description="Time the toolkit."
    )
    choices = f"suites: {', '.join(known)}; rows of the table: {', '.join(table.ROWS)}"
    parser.add_argument("names", nargs="*", metavar="NAME", help=choices)
    parser.add_argument("--quick", action="store_true", help="the rows that have targets, once")
    parser.add_argument("--rounds", type=int, help="default: 5, or 1 with --quick")
    parser.add_argument("--against", action="append", choices=groups, help="default: all three")
    parser.add_argument("--bfloat16", action="store_true", help="for the models, on all sides")
    parser.add_argument("--json", type=Path, metavar="FILE", help="for the models' figures")
    args = parser.parse_args()
    if unknown := set(args.names) - known.keys() - table.ROWS.keys():
        parser.error(f"unknown names: {', '.join(unknown)}")
    everything = [*(name for name in known if name not in unfit), *table.ROWS]
    names = args.names or (table.QUICK if args.quick else everything)
    args.rounds = args.rounds or (1 if args.quick else 5)
    rows = [name for name in names if name in table.ROWS]
    if rows:
        known["table"] = functools.partial(table.table, rows)
        names = [*(name for name in names if name not in rows), "table"]
    device = torch.cuda.get_device_name() if on_gpu else f"{suites.CORES} CPU cores"
    print(f"torch {torch.__version__} on {device}; median (lowest–highest) of {args.rounds} rounds")
    figures = {}
    for name in names:
        print(flush=True)
        with tempfile.TemporaryDirectory(prefix="toolkit-bench-") as folder:
            figures[name] = known[name](Path(folder), args.rounds)
    if args.json:
        args.json.write_text(json.dumps(figures, indent=2) + "\n")


if __name__ == "__main__":
    main()
