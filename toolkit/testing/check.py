"""`toolkit check`: testing that a config's components resume exactly and scale to more devices."""

import dataclasses
import math
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from toolkit.checkpoint.checkpointer import FINAL
from toolkit.engine.step.proof import CHECKED
from toolkit.runs import read_json
from toolkit.runs.folder import RESULTS
from toolkit.utils import UserError
from toolkit.utils.errors import EXIT_PREEMPTED, EXIT_USER_ERROR

from . import audit_probe, probe
from .compare import differences, run_difference
from .device_probe import train_on_stand_in

_SAVE_IT = (
    "Save what a hook remembers in state_dict, and what a module remembers in a buffer or "
    "get_extra_state. Draw random numbers from the global generators."
)
_MOVE_IT = (
    "A tensor that a module keeps must be a buffer (register_buffer) or a parameter, and a new one "
    "needs device=. Call .cpu() before .numpy()."
)
_FOR_COMPARISON = {
    "MODEL.DEVICE": "cpu",
    "MODEL.COMPILE": False,
    "SOLVER.AMP.ENABLED": False,
    "SOLVER.CHECK_SPLIT": False,
    "DISTRIBUTED.FSDP": False,
    "DISTRIBUTED.SYNC_BN": False,
    "TEST.EVAL_PERIOD": 0,
}


@dataclasses.dataclass
class Finding:
    """The outcome of one check: its promise, the problem if it failed, and any advice."""

    promise: str
    problem: str | None = None
    advice: Sequence[str] = ()

    def __str__(self) -> str:
        head = (
            f"FAIL  {self.promise}\n      {self.problem}"
            if self.problem
            else f"ok    {self.promise}"
        )
        return "\n".join([head, *(f"      advice: {line}" for line in self.advice)])


def check_config(config_file: str | os.PathLike[str], overrides: Sequence[Any] = ()) -> None:
    """Run the checks of `toolkit check` from a test.

    The checks make short runs in a temporary folder. Those runs are separate processes, so the
    config must name the files of its components in `PLUGINS`.

    Args:
        config_file: The path of a YAML file, or the name of a recipe.
        overrides: Config overrides, as `[KEY, VALUE, ...]`.

    Raises:
        AssertionError: For the first check that fails, with the problem and how to correct it.
        UserError: If the config has a mistake that keeps the run from being built.
    """
    for finding in run_checks(os.fspath(config_file), overrides):
        if finding.problem:
            raise AssertionError(str(finding))


def run_checks(config_file: str, overrides: Sequence[Any]) -> Iterator[Finding]:
    """Run the checks in order, in a temporary folder, and stop after the first that fails."""
    with tempfile.TemporaryDirectory(prefix="toolkit-check-") as folder:
        checks = _Checks(config_file, list(overrides), Path(folder))
        for promise, check in (
            ("the config builds", checks.builds),
            ("a few steps run, the same each time", checks.repeats),
            ("a stop and resume is bit-exact", checks.resumes),
            ("every key that is set is read", checks.reads_keys),
            ("every trainable parameter gets a gradient", checks.trains_everything),
            ("two processes keep the same weights", checks.stays_in_step),
            ("a step is the same on two processes, and in chunks", checks.splits),
            ("two processes evaluate like one", checks.evaluates),
            ("it keeps a GPU's rules, on a stand-in device", checks.suits_a_gpu),
        ):
            try:
                advice = check()
            except _Broken as broken:
                yield Finding(promise, str(broken))
                return
            yield Finding(promise, advice=advice or ())


class _Broken(Exception):
    pass


class _Refused(_Broken):
    """The run ended with a UserError."""


class _Checks:
    def __init__(self, config_file: str, overrides: list[Any], folder: Path) -> None:
        self.config_file, self.overrides, self.folder = config_file, overrides, folder
        self.settings: dict[str, Any] = {"SEED": 0, "WANDB.ENABLED": False, "MLFLOW.ENABLED": False}
        self.half = 4
        self.facts: dict[str, Any] = {}

    def _run(
        self,
        function: Callable[..., None],
        name: str,
        *args: Any,
        expect: int = 0,
        only: Mapping[str, Any] | None = None,
    ) -> Path:
        """Run in the folder `name`, with the shared settings and those `only` for this run."""
        settings = self.settings | dict(only or {}) | {"OUTPUT_DIR": self.folder / name}
        overrides = self.overrides + [word for pair in settings.items() for word in pair]
        status, text = probe.in_new_process(function, self.config_file, overrides, *args)
        if status == EXIT_USER_ERROR and function is probe.build:
            raise UserError(text.removeprefix("error: "))
        if status == EXIT_USER_ERROR:
            raise _Refused(text)
        if status != expect:
            raise _Broken(text or "the run did not stop on SIGTERM")
        return self.folder / name

    def builds(self) -> None:
        self.facts = read_json(self._run(probe.build, "built") / probe.FACTS)
        self.half = max(self.half, self.facts["cycle"])
        self.settings |= {
            "SOLVER.MAX_ITER": 2 * self.half,
            "SOLVER.CHECKPOINT_PERIOD": 0,
            "LOG_PERIOD": 2,
            "TEST.EVAL_PERIOD": self.half,
            "TEST.EVAL_START": 0,
            "TEST.PATIENCE": 0,
            "EMA.WARMUP": "ratio",
            "TEST.IMS_PER_BATCH": 7,  # 21 samples make uneven shards, and uneven batches in them
            "TEST.MAX_BATCHES": 3,
            "TENSORBOARD.ENABLED": False,
        }

    def repeats(self) -> list[str]:
        first = self._run(probe.train, "first")
        log = (first / "log.txt").read_text("utf-8")
        advice = [
            f"{kernel} has no deterministic form on this device, so runs there match only up to "
            "rounding. The comparisons are made on the CPU."
            for kernel in sorted(set(re.findall(r"(\S+) has no deterministic form", log)))
        ]
        if self.facts["on_accelerator"] and not self.facts["deterministic"]:
            advice.append(
                "With DETERMINISTIC false, runs on this device match only up to rounding. The "
                "comparisons are made on the CPU."
            )
        if advice:
            self.settings["MODEL.DEVICE"] = "cpu"
            shutil.rmtree(first)
            first = self._run(probe.train, "first")
        if found := run_difference(first, self._run(probe.train, "again")):
            raise _Broken(f"Between two runs with one seed, {found}. Is a generator unseeded?")
        return advice

    def resumes(self) -> None:
        self._run(probe.train, "resumed", self.half + 1, expect=EXIT_PREEMPTED)
        self._run(probe.train, "resumed")
        first, again, resumed = (
            torch.load(self.folder / name / probe.LIVE_STATE)
            for name in ("first", "again", "resumed")
        )
        incidental = {path for path, _ in differences(first, again)}  # such as times and paths
        unsaved = [entry for entry in differences(first, resumed) if entry[0] not in incidental]
        found = run_difference(self.folder / "first", self.folder / "resumed")
        if unsaved:
            path, how = unsaved[0]
            effect = (
                f"As a result, {found}."
                if found
                else ("If it cannot affect a run, list its name in the class's `transient_state`.")
            )
            raise _Broken(f"After a resume, {path} differs: {how}. {effect} {_SAVE_IT}")
        if found:
            raise _Broken(f"After a resume, {found}. {_SAVE_IT}")

    def reads_keys(self) -> None:
        unread = read_json(self.folder / "first" / probe.FACTS)["unread"]
        if keys := [key for key in unread if key not in self.settings]:
            raise _Broken(
                f"Nothing read {', '.join(keys)}, so setting that has no effect. It is probably "
                "meant for another task, or needs a switch that is off. Remove it."
            )

    def trains_everything(self) -> None:
        if idle := read_json(self.folder / "first" / probe.FACTS)["idle"]:
            more = f" and {len(idle) - 3} more" if len(idle) > 3 else ""
            raise _Broken(
                f"{', '.join(idle[:3])}{more} never got a gradient in an optimizer. Look for a "
                "layer that forward skips, a detach() or no_grad(), or a module that no optimizer "
                "or phase holds. If it should not train, freeze it with requires_grad_(False) or "
                "SOLVER.FREEZE."
            )

    def _look_inside(
        self, watch: Callable[..., None], processes: int, chunks: int
    ) -> dict[str, Any]:
        name = f"{watch.__name__}{processes}{chunks}"
        only = _FOR_COMPARISON | {"SOLVER.ACCUMULATION_STEPS": chunks}
        return read_json(self._run(watch, name, processes, only=only) / probe.FACTS)

    def stays_in_step(self) -> list[str]:
        try:
            facts = self._look_inside(audit_probe.watch_drift, 2, 1)
        except _Refused as refusal:
            return [f"This was not checked, since two processes are refused: {refusal}"]
        if facts:
            raise _Broken(
                f"After step {facts['step']}, {facts['drifted']} differs between the processes. "
                "Gradients are averaged only in the phase's own backward pass, so look for a hook "
                "or an optimizer that changes gradients or weights by this process's data or "
                "random numbers. Put such a term in the loss, or average it with "
                "comm.all_reduce_sum."
            )
        return []

    def splits(self) -> list[str]:
        advice = []
        for how, processes, chunks in ("On two processes", 2, 1), ("In two chunks", 1, 2):
            try:
                facts = self._look_inside(audit_probe.watch_split, processes, chunks)
            except _Refused:
                continue  # A split that is refused cannot give a wrong result.
            if "problem" in facts:
                raise _Broken(f"{how}: {facts['problem']}")
            if facts["verdict"] != CHECKED:
                advice.append(f"{how}, this was {facts['verdict']}.")
        return advice

    def evaluates(self) -> None:
        if not read_json(self.folder / "first" / RESULTS):
            return  # the config evaluates nothing
        only: dict[str, Any] = {
            "MODEL.WEIGHTS": self.folder / "first" / FINAL,
            "MODEL.WEIGHTS_INTO": "",
        }
        only |= {"MODEL.DEVICE": "cpu"} if self.facts["accelerators"] < 2 else {}
        one, two = (
            read_json(
                self._run(probe.evaluate, f"eval{count}", count, only=only) / "eval" / RESULTS
            )
            for count in (1, 2)
        )
        for name, metrics in one.items():
            for metric, value in metrics.items():
                other = two.get(name, {}).get(metric)
                numbers = isinstance(value, float) and isinstance(other, float)
                close = numbers and math.isclose(value, other, rel_tol=1e-4, abs_tol=1e-6)
                if value != other and not close:
                    raise _Broken(
                        f"{name}/{metric} is {value} on one process and {other} on two. An "
                        "evaluator must combine sums and counts from all ranks (comm.all_gather)."
                    )

    def suits_a_gpu(self) -> list[str]:
        # Logging, validation and compiling would obscure which waits the steps themselves cause.
        only: dict[str, Any] = {
            "MODEL.DEVICE": "standin",
            "MODEL.COMPILE": False,
        }
        only |= {"LOG_PERIOD": 0, "TEST.EVAL_PERIOD": 0}
        try:
            facts = read_json(self._run(train_on_stand_in, "stand-in", only=only) / probe.FACTS)
        except _Broken as broken:  # native code may crash on a device that it does not know
            facts = {"unable": f"{str(broken).splitlines()[-1]}."}
        if "fault" in facts:
            raise _Broken(f"{facts['fault']} {_MOVE_IT}")
        if "unable" in facts:
            return [f"This was not checked, since the stand-in cannot run it: {facts['unable']}"]
        return list(facts["waits"])
