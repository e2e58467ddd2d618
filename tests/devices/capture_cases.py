"""A plugin with models and hooks that a graph can or cannot repeat."""

import itertools
import os
import random
import signal

import torch
from torch import nn

from toolkit.engine import HOOK_REGISTRY, HookBase
from toolkit.modeling import MODEL_REGISTRY
from toolkit.utils import events

hidden_counter = itertools.count()
current = {}


@MODEL_REGISTRY.register(name="case")
class Case(nn.Module):
    def __init__(self, num_classes: int, fault: str = ""):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Tanh())
        self.twins = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
        self.out = nn.Linear(8, num_classes)
        self.fault, self.calls = fault, {"training": 0}
        self.generator = torch.Generator() if fault == "generator" else None

    def forward(self, inputs):
        x = self.out(self.twins(self.body(inputs)))
        if not self.training or "trainer" not in current:
            return x
        current["calls"] += 1
        events.log("largest", x.max())
        if self.fault == "wait":
            return x / x.abs().max().item()
        if self.fault == "counter":
            self.calls["training"] += 1
        if self.fault == "hidden counter":
            return x * (1 + next(hidden_counter) / 100)
        # The next two would show in no comparison of the first steps.
        if self.fault == "host numbers" and random.random() < 0.01:
            return -x
        if self.fault == "step" and current["trainer"].task.epoch == 4:
            return -x
        if self.fault == "copy":
            return x + torch.ones(3).to(x.device, non_blocking=True)
        return x


@HOOK_REGISTRY.register(name="steer")
class Steer(HookBase):
    """Logs how often Python ran the model in each step, and changes the run in a chosen way."""

    def __init__(self, action: str = ""):
        self.action = action

    def before_step(self):
        trainer = self.trainer
        current.update(trainer=trainer, calls=0)
        if os.environ.get("CASE_EAGER") and trainer.optimization._capture:
            trainer.optimization._capture.patience = -1
        if os.environ.get("CASE_STOP") == str(trainer.iter):
            os.kill(os.getpid(), signal.SIGTERM)
        if self.action == "dropout" and trainer.iter == 8:
            trainer.model.body[2].p = 0.5
        if self.action == "shapes":
            trainer.batch = [part[: 8 + trainer.iter % 3] for part in trainer.batch]
        if self.action == "nan" and trainer.iter == 7:
            trainer.batch = [trainer.batch[0] * torch.nan, trainer.batch[1]]

    def after_step(self):
        self.trainer.log("gradient", self.trainer.model.out.weight.grad.sum())
        self.trainer.log("outputs", self.trainer.task.outputs.sum())
        with open(self.trainer.output_dir / "calls.txt", "a") as file:
            print(current["calls"], file=file)
