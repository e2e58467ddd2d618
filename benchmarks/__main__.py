"""`python -m benchmarks [SUITE ...]`."""

import argparse
import functools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch


def main() -> None:
    os.environ.setdefault("BENCH_DEVICE", "cuda" if torch.cuda.is_available() else "cpu")
    from . import suites

    models = ["convnet", "pooled", "resnet20", "resnet50"]
    known: dict[str, Callable[[Path, int], None]] = {
        name: functools.partial(suites.throughput, name) for name in models
    }
    others = ["alternatives", "jpeg", "overhead", "start_up", "resume", "checkpoints", "memory"]
    known |= {name: getattr(suites, name) for name in [*others, "sharding"]}
    on_gpu = suites.DEVICE == "cuda"
    unfit = ["resnet50"] if not on_gpu else ["sharding"] if torch.cuda.device_count() < 2 else []
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Time the toolkit.")
    parser.add_argument("names", nargs="*", metavar="SUITE", help=f"of: {', '.join(known)}")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if unknown := set(args.names) - known.keys():
        parser.error(f"unknown suites: {', '.join(unknown)}")
    device = torch.cuda.get_device_name() if on_gpu else f"{suites.CORES} CPU cores"
    print(f"torch {torch.__version__} on {device}; median (lowest–highest) of {args.rounds} rounds")
    for name in args.names or [name for name in known if name not in unfit]:
        print(flush=True)
        with tempfile.TemporaryDirectory(prefix="toolkit-bench-") as folder:
            known[name](Path(folder), args.rounds)


if __name__ == "__main__":
    main()
