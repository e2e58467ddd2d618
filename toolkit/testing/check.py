"""`toolkit check`: testing that a config's components resume exactly and scale to more devices."""

import math
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from toolkit.config import load_config
from toolkit.runs.folder import FINAL
from toolkit.utils import Preempted, Settings, StrPath, UserError

from . import probe
from .compare import differences, run_difference
from .probe import Failure, Load, T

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


class Finding(NamedTuple):
    """The outcome of one check: its promise, the problem if it failed, and any advice."""

    promise: str
    problem: str | None = None
    advice: Sequence[str] = ()

    def __str__(self) -> str:
        lines = (
            [f"FAIL  {self.promise}", self.problem] if self.problem else [f"ok    {self.promise}"]
        )
        return "\n      ".join(lines + [f"advice: {line}" for line in self.advice])


def check_config(config_file: StrPath, overrides: Sequence[object] = ()) -> None:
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
    for finding in run_checks(config_file, overrides):
        if finding.problem:
            raise AssertionError(str(finding))


def run_checks(config_file: StrPath, overrides: Sequence[Any]) -> Iterator[Finding]:
    """Run the checks in order, in a temporary folder, and stop after the first that fails."""
    with tempfile.TemporaryDirectory(prefix="toolkit-check-") as folder:
        checks = _Checks(config_file, overrides, Path(folder))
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
                yield Finding(promise, advice=check() or ())
            except (Failure, UserError) as error:
                if isinstance(error, UserError) and check == checks.builds:
                    raise
                yield Finding(promise, str(error))
                return


class _Checks:
    """The checks, which build on each other. Each returns any advice, or raises a `Failure`."""

    def __init__(self, config_file: StrPath, overrides: Sequence[Any], folder: Path) -> None:
        self.config_file = config_file
        self.overrides = overrides
        self.folder = folder
        self.settings: Settings = {"SEED": 0, "WANDB.ENABLED": False, "MLFLOW.ENABLED": False}
        self.audits: dict[str, dict[str, str]] = {}

    def _run(
        self,
        function: Callable[[Load], T],
        name: str,
        processes: int = 1,
        only: Settings | None = None,
    ) -> T:
        """Run in the folder `name`, with the shared settings and those `only` for this run."""
        settings = self.settings | (only or {}) | {"OUTPUT_DIR": self.folder / name}
        overrides = [*self.overrides, *chain(*settings.items())]
        return probe.run(function, partial(load_config, self.config_file, overrides), processes)

    def builds(self) -> None:
        cycle, self.may_differ, self.accelerators = self._run(probe.build, "built")
        self.half = max(cycle, 4)
        self.settings |= {
            "SOLVER.MAX_ITER": 2 * self.half,
            "SOLVER.CHECKPOINT_PERIOD": 0,
            "LOG_PERIOD": 2,
            "TEST.EVAL_PERIOD": self.half,
            "TEST.EVAL_START": 0,
            "TEST.PATIENCE": 0,
            "EMA.WARMUP": "ratio",
            "TEST.IMS_PER_BATCH": 7,  # 21 samples make uneven shards, and uneven batches in them.
            "TEST.MAX_BATCHES": 3,
            "TENSORBOARD.ENABLED": False,
        }

    def repeats(self) -> list[str]:
        self.first = self._run(probe.train, "first")
        self.first_folder = self.folder / "first"
        log = (self.first_folder / "log.txt").read_text("utf-8")
        kernels = sorted(set(re.findall(r"\S+ has no deterministic form", log)))
        causes = [*kernels, "DETERMINISTIC is false"] if self.may_differ else kernels
        if causes:
            self.settings["MODEL.DEVICE"] = "cpu"
            self.first = self._run(probe.train, "cpu")
            self.first_folder = self.folder / "cpu"
        self.again = self._run(probe.train, "again")
        found = run_difference(self.first_folder, self.folder / "again")
        if found:
            raise Failure(f"Between two runs with one seed, {found}. Is a generator unseeded?")
        return [
            f"{cause}, so runs on this device match only up to rounding. The comparisons are made "
            "on the CPU."
            for cause in causes
        ]

    def resumes(self) -> None:
        with suppress(Preempted):
            self._run(partial(probe.train, stop_after=self.half + 1), "resumed")
            raise Failure("the run did not stop on SIGTERM")
        first = self.first["attributes"]
        resumed = self._run(probe.train, "resumed")["attributes"]
        # Attributes such as times and paths differ between any two runs.
        incidental = dict(differences(first, self.again["attributes"]))
        found = run_difference(self.first_folder, self.folder / "resumed")
        for path, how in differences(first, resumed):
            if path not in incidental:
                harmless = (
                    "If it cannot affect a run, list its name in the class's `transient_state`"
                )
                effect = f"As a result, {found}" if found else harmless
                raise Failure(f"After a resume, {path} differs: {how}. {effect}. {_SAVE_IT}")
        if found:
            raise Failure(f"After a resume, {found}. {_SAVE_IT}")

    def reads_keys(self) -> None:
        keys = [key for key in self.first["unread"] if key not in self.settings]
        if keys:
            raise Failure(
                f"Nothing read {', '.join(keys)}, so setting that has no effect. It is probably "
                "meant for another task, or needs a switch that is off. Remove it."
            )

    def trains_everything(self) -> None:
        idle = self.first["idle"]
        if idle:
            more = f" and {len(idle) - 3} more" if len(idle) > 3 else ""
            raise Failure(
                f"{', '.join(idle[:3])}{more} never got a gradient in an optimizer. Look for a "
                "layer that forward skips, a detach() or no_grad(), or a module that no optimizer "
                "or phase holds. If it should not train, freeze it with requires_grad_(False) or "
                "SOLVER.FREEZE."
            )

    def _audit(self, how: str, processes: int, chunks: int) -> dict[str, str]:
        only = _FOR_COMPARISON | {"SOLVER.ACCUMULATION_STEPS": chunks}
        self.audits[how] = self._run(probe.audit, f"audit{processes}", processes, only)
        return self.audits[how]

    def stays_in_step(self) -> list[str]:
        try:
            found = self._audit("On two processes", 2, 1)
        except UserError as refusal:
            return [f"This was not checked, since two processes are refused: {refusal}"]
        if "drift" in found:
            raise Failure(
                f"{found['drift']} between the processes. Gradients are averaged only in the "
                "phase's own backward pass, so look for a hook or an optimizer that changes "
                "gradients or weights by this process's data or random numbers. Put such a term in "
                "the loss, or average it with comm.all_reduce_sum."
            )
        return []

    def splits(self) -> list[str]:
        with suppress(UserError):  # A split that is refused cannot give a wrong result.
            self._audit("In two chunks", 1, 2)
        advice = []
        for how, found in self.audits.items():
            if "split" in found:
                raise Failure(f"{how}: {found['split']}")
            if "unchecked" in found:
                advice.append(f"{how}, this was {found['unchecked']}.")
        return advice

    def evaluates(self) -> None:
        if not self.first["results"]:
            return  # The config evaluates nothing.
        only = {"MODEL.WEIGHTS": str(self.first_folder / FINAL), "MODEL.WEIGHTS_INTO": ""}
        if self.accelerators < 2:
            only["MODEL.DEVICE"] = "cpu"
        one, two = (self._run(probe.evaluate, f"eval{count}", count, only) for count in (1, 2))
        for name, metrics in one.items():
            for metric, value in metrics.items():
                other = two.get(name, {}).get(metric, math.nan)
                # A metric may also be a text, a count or NaN, which must be the same.
                is_close = isinstance(value, float) and math.isclose(
                    value, other, rel_tol=1e-4, abs_tol=1e-6
                )
                if str(value) != str(other) and not is_close:
                    raise Failure(
                        f"{name}/{metric} is {value} on one process and {other} on two. An "
                        "evaluator must combine sums and counts from all ranks (comm.all_gather)."
                    )

    def suits_a_gpu(self) -> list[str]:
        # Logging, validation and compiling would obscure which waits the steps themselves cause.
        only = {
            "MODEL.DEVICE": "standin",
            "MODEL.COMPILE": False,
            "LOG_PERIOD": 0,
            "TEST.EVAL_PERIOD": 0,
        }
        try:
            found = self._run(probe.train_on_stand_in, "stand-in", only=only)
        except (Failure, UserError) as error:
            # Native code may crash on a device that it does not know, and a plugin may have claimed
            # torch's one extension device.
            found = {"unable": f"{str(error).splitlines()[-1]}."}
        if "fault" in found:
            raise Failure(f"{found['fault']} {_MOVE_IT}")
        if "unable" in found:
            return [f"This was not checked, since the stand-in cannot run it: {found['unable']}"]
        return found["waits"]
