"""The runs of `toolkit check` that look inside a step, on one process or on two."""

import json
from typing import Any

from toolkit.config import load_config
from toolkit.engine import DefaultTrainer, HookBase, launch
from toolkit.engine.step.proof import SplitError
from toolkit.utils import comm, digest

from .probe import FACTS


class _Drift(HookBase):
    """Notes the first parameter that differs between the ranks."""

    def after_step(self) -> None:
        own = {name: digest(value) for name, value in self.trainer.task.named_parameters()}
        first, second = comm.all_gather(own)
        if name := next((name for name in first if first[name] != second[name]), None):
            self.trainer.stop_early()
            if comm.is_main_process():
                facts = {"drifted": name, "step": self.trainer.iter}
                (self.trainer.output_dir / FACTS).write_text(json.dumps(facts))


class _Split(HookBase):
    """Repeats the proof's comparison of the split step with the whole one, on every batch."""

    def before_step(self) -> None:
        optimization = self.trainer.optimization
        try:
            facts = {
                "verdict": optimization.proof.check_split(optimization.runners, self.trainer.chunks)
            }
        except SplitError as error:
            facts = {"problem": str(error)}
            self.trainer.stop_early()
        if comm.is_main_process():
            (self.trainer.output_dir / FACTS).write_text(json.dumps(facts))


def watch_drift(config_file: str, overrides: list[Any], processes: int) -> None:
    launch(_train, processes, args=(config_file, overrides, _Drift), start_method="fork")


def watch_split(config_file: str, overrides: list[Any], processes: int) -> None:
    launch(_train, processes, args=(config_file, overrides, _Split), start_method="fork")


def _train(config_file: str, overrides: list[Any], hook: type[HookBase]) -> None:
    class Trainer(DefaultTrainer):
        def build_hooks(self) -> list[HookBase]:
            return [*super().build_hooks(), hook()]

    Trainer(load_config(config_file, overrides)).train()
