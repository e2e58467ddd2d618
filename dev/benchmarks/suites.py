"""The comparisons. Each prints its own Markdown."""

import dataclasses
import importlib.util
import os
import statistics
from collections.abc import Sequence
from pathlib import Path

from tabulate import tabulate

from .datasets import write_arrays, write_jpegs
from .language import small_gpt
from .runner import Figures, interleave, ratios, run, spread
from .targets import GPU_TARGETS
from .trial import DEVICE, Trial
from .workloads import BATCH, JPEG_BATCH

CORES = len(os.sched_getaffinity(0))
PEERS = {"plain loop": "plain"} | {
    name: f"with_{name.lower()}"
    for name in ("Lightning", "Accelerate", "mmengine")
    if importlib.util.find_spec(name.lower())
}


def _median(figures: list[Figures], name: str) -> float:
    return float(statistics.median(each[name] for each in figures))


def throughput(
    workload: str, against: Sequence[str], folder: Path, rounds: int, bfloat16: bool = False
) -> Figures:
    data = write_arrays(folder, 224 if workload == "resnet50" else 28)
    seconds = 2.5 if workload.startswith("resnet") else 1.5
    trial = Trial(workload, data, seconds=seconds, bfloat16=bfloat16)
    tuned = dataclasses.replace(trial, channels_last=True, compiled=DEVICE == "cuda")
    counts = sorted({0, 1, CORES // 2, min(CORES, 16)})
    options = [dataclasses.replace(tuned, workers=count) for count in counts]
    entries = {"toolkit": ("ours", trial)}
    if "ceiling" in against:
        entries["ceiling"] = ("ceiling", trial)
    for name, contender in PEERS.items():
        if "peers" in against:
            entries[name] = (contender, trial)
        if "tuned" in against:
            best = max(options, key=lambda option: run(contender, option)["steps_per_s"])
            entries[f"{name}, tuned ({best.workers} workers)"] = (contender, best)
    results = interleave(entries, rounds)
    rows = [
        [
            name,
            f"{_median(figures, 'steps_per_s') * BATCH:,.0f}",
            spread(ratios(results["toolkit"], figures)) if name != "toolkit" else "",
            f"{_median(figures, 'memory'):,.0f}",
        ]
        for name, figures in results.items()
    ]
    headers = [workload, "images/s", "toolkit's speed over it", "peak MiB"]
    print(tabulate(rows, headers, "github", disable_numparse=True))
    ours = results.pop("toolkit")
    return {
        "images_per_s": _median(ours, "steps_per_s") * BATCH,
        "speed_over": {
            name: statistics.median(ratios(ours, each)) for name, each in results.items()
        },
    }


def target(name: str, folder: Path, rounds: int) -> Figures:
    """Our speed over the rival of a GPU target, by default and with the step as one graph."""
    goal = GPU_TARGETS[name]
    if goal.workload == "gpt":
        ours, plain, trial = "text_ours", "plain_gpt", small_gpt(folder)
    else:
        # Without a GPU this is a rehearsal, for which a small model will do.
        workload = goal.workload if DEVICE == "cuda" else "convnet"
        data = write_arrays(folder, 224 if workload == "resnet50" else 28)
        ours, plain, trial = "ours", "plain", Trial(workload, data, seconds=2.5)
    trial = dataclasses.replace(trial, bfloat16=goal.bfloat16)
    rival = ("ceiling" if goal.rival == "the bare model" else plain, trial)
    captured = ["MODEL.CAPTURE=true"]
    if goal.rival == "a compiled loop" and DEVICE == "cuda":
        workers = min(CORES, 16)
        rival = (
            plain,
            dataclasses.replace(trial, compiled=True, channels_last=True, workers=workers),
        )
        captured.append("MODEL.COMPILE=true")
    entries = {
        "rival": rival,
        "by default": (ours, trial),
        f"with {' '.join(captured)}": (ours, dataclasses.replace(trial, arguments=tuple(captured))),
    }
    results = interleave(entries, rounds)
    theirs = results.pop("rival")
    for how, figures in results.items():
        print(f"{name}, {how}: {spread(ratios(figures, theirs))}× {goal.rival}")
    return {how: statistics.median(ratios(figures, theirs)) for how, figures in results.items()}


def alternatives(folder: Path, rounds: int) -> None:
    """Settings that are not defaults, against the defaults."""
    trial = Trial("resnet20", write_arrays(folder), seconds=2.5)
    settings = ["MODEL.CHANNELS_LAST false", "MODEL.CHANNELS_LAST true", "EMA.ENABLED true"]
    settings += ["SOLVER.OPTIMIZER.ARGS.implementation fused"]
    if DEVICE == "cpu":
        settings += [f"--num-procs {CORES}", "MODEL.COMPILE true", "MODEL.CPU_KERNELS false"]
    else:
        settings += [
            "SOLVER.AMP.ENABLED true",
            "MODEL.CAPTURE true",
            "MODEL.COMPILE true MODEL.COMPILE_MODE reduce-overhead",
        ]
    entries = {
        setting: ("ours", dataclasses.replace(trial, arguments=tuple(setting.split())))
        for setting in ["", *settings]
    }
    results = interleave(entries, rounds)
    rows = [[f"`{name}`", spread(ratios(results[name], results[""]))] for name in settings]
    print(tabulate(rows, ["ResNet-20 with", "speed over the defaults"], "github"))


def determinism(folder: Path, rounds: int) -> Figures:
    """What `DETERMINISTIC false` gains over the default."""
    gains = {}
    for workload in ["resnet20", "resnet50"] if DEVICE == "cuda" else ["resnet20"]:
        trial = Trial(
            workload, write_arrays(folder, 224 if workload == "resnet50" else 28), seconds=2.5
        )
        free = dataclasses.replace(trial, arguments=("DETERMINISTIC", "false"))
        results = interleave({"free": ("ours", free), "default": ("ours", trial)}, rounds)
        gains[workload] = statistics.median(ratios(*results.values()))
        print(f"{workload} with DETERMINISTIC false: {spread(ratios(*results.values()))}×")
    return gains


def jpeg(folder: Path, rounds: int) -> None:
    trial = Trial("jpeg", write_jpegs(folder), seconds=3, workers=min(CORES, 8))
    results = interleave(
        {name: (f"jpeg_{name}", trial) for name in ("ours", "torchvision")}, rounds
    )
    ours, theirs = (_median(figures, "steps_per_s") * JPEG_BATCH for figures in results.values())
    ratio = spread(ratios(*results.values()))
    print(f"JPEGs, {trial.workers} workers: {ours:,.0f} against {theirs:,.0f} images/s, {ratio}×")


def overhead(folder: Path, rounds: int) -> None:
    trial = Trial("empty", "", seconds=1)
    names = ("ours", "with_lightning", "ceiling")
    results = interleave({name: (name, trial) for name in names}, rounds)
    ours, theirs, bare = ([1e6 / each["steps_per_s"] for each in results[name]] for name in names)
    shares = [(a - c) / (b - c) for a, b, c in zip(ours, theirs, bare, strict=True)]
    print(f"µs per step of an empty model: toolkit {spread(ours, '.0f')}, ", end="")
    print(f"Lightning {spread(theirs, '.0f')}, bare loop {spread(bare, '.0f')}")
    print(f"The engine's own cost is {spread(shares)} of Lightning's")


def resume(folder: Path, rounds: int) -> None:
    entries = {}
    for steps in (50, 5000):
        where = ("--resume", f"OUTPUT_DIR={folder}/resume{steps}")
        trial = Trial("convnet", write_arrays(folder), seconds=0, arguments=where)
        length = (*where, f"SOLVER.MAX_ITER={steps}")
        run("ours", dataclasses.replace(trial, seconds=-1, arguments=length))
        entries[f"{steps:,}"] = ("ours", trial)
    for name, figures in interleave(entries, rounds).items():
        seconds = [each["first_step"] - each["started"] for each in figures]
        print(f"Seconds to resume after {name} steps, imports aside: {spread(seconds)}")


def checkpoints(folder: Path, rounds: int) -> None:
    for background in (True, False):
        words = "HOOKS=bench_pause SOLVER.CHECKPOINT_PERIOD=8 CHECKPOINT.KEEP_LAST=1"
        arguments = (*words.split(), f"CHECKPOINT.BACKGROUND={background}")
        figures = run("ours", Trial("ballast", write_arrays(folder), arguments=arguments))
        print(
            f"400 MB, background {background}: training pauses {spread(figures['pauses'])} s; ",
            end="",
        )
        print(f"a copy takes {spread(figures['copies'])} s")


def memory(folder: Path, rounds: int) -> None:
    data = write_arrays(folder)
    arguments = ("HOOKS=bench_memory", "SOLVER.MAX_ITER=5000", "DATASETS.VAL_FRACTION=0.05")
    figures = run("ours", Trial("convnet", data, arguments=arguments))
    print(f"Peak MiB after 500 steps: {figures['early']:,.0f}; after 5,000: {figures['late']:,.0f}")


def sharding(folder: Path, rounds: int) -> None:
    rows = []
    for processes in (2, 4) if DEVICE == "cpu" else (2,):
        for sharded in (False, True):
            words = f"--num-procs={processes} DISTRIBUTED.FSDP={sharded} HOOKS=bench_memory"
            words += " SOLVER.OPTIMIZER=adamw SOLVER.BASE_LR=1e-4 SOLVER.MAX_ITER=3"
            figures = run(
                "ours", Trial("wide", write_arrays(folder), arguments=tuple(words.split()))
            )
            peak = figures["gpu"] or figures["late"]
            rows.append([processes, "FSDP" if sharded else "DDP", figures["state"], peak])
    print(tabulate(rows, ["ranks", "", "state MiB per rank", "peak MiB"], "github", ",.0f"))
