"""A tiny plugin that uses everything which could bend a run: noise, statistics and state.

Faults come from the environment, since a config may not change on resume:

    TOY_FAULT=ACTION@STEP[@RANK]   act in that step; STEP `eval` acts inside an evaluation
    TOY_READS=FILE                 append the index of each training sample that is read
    TOY_PHASE=FILE                 keep `step` or `eval` in this file, and take some time over each
"""

import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

from toolkit.data import DATASET_REGISTRY
from toolkit.engine import HOOK_REGISTRY, HookBase
from toolkit.evaluation import EVALUATOR_REGISTRY, GatheringEvaluator
from toolkit.modeling import MODEL_REGISTRY
from toolkit.utils import comm, signals


def fault(where):
    action, _, rest = os.environ.get("TOY_FAULT", "").partition("@")
    when, _, rank = rest.partition("@")
    if when != str(where) or (rank and int(rank) != comm.get_rank()):
        return
    os.environ["TOY_FAULT"] = ""
    if action == "raise":
        raise ZeroDivisionError("the toy broke")
    if action == "hang":
        # Python does not handle a signal that arrives just before a sleep until that sleep ends.
        for _ in range(120):
            time.sleep(5)
    name, _, target = action.partition(">")
    pid = {"": os.getpid(), "launcher": os.getppid(), "group": 0}[target]
    os.kill(pid, signal.Signals[name])


def mark_phase(name):
    if (path := os.environ.get("TOY_PHASE")) and comm.is_main_process():
        Path(path).write_text(name)
        time.sleep(0.01)


def make_points(size, seed):
    inputs = torch.randn(size, 6, generator=torch.Generator().manual_seed(seed))
    return inputs, torch.stack(
        [inputs[:, 0], inputs[:, 1] * inputs[:, 2], -inputs[:, 3]], 1
    ).argmax(1)


def noise():
    return 0.1 * (torch.randn(6) + random.gauss(0, 1) + float(np.random.randn()))


@DATASET_REGISTRY.register(name="toy_points_train")
class Points(torch.utils.data.Dataset):
    classes = ("a", "b", "c")

    def __init__(self, size: int = 50, seed: int = 0, noisy: bool = True):
        self.inputs, self.labels = make_points(size, seed)
        self.noisy = noisy

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        if self.noisy and (path := os.environ.get("TOY_READS")):
            with open(path, "a") as file:
                file.write(f"{index}\n")
        return self.inputs[index] + (noise() if self.noisy else 0), self.labels[index]


@DATASET_REGISTRY.register()
def toy_points_test(size: int = 23, seed: int = 1):
    return Points(size, seed, noisy=False)


@DATASET_REGISTRY.register(name="toy_stream")
class Stream(torch.utils.data.IterableDataset):
    classes = Points.classes

    def __init__(self, size: int = 37):
        self.inputs, self.labels = make_points(size, 0)

    def __iter__(self):
        for index in torch.randperm(len(self.labels)):
            yield self.inputs[index] + noise(), self.labels[index]


@MODEL_REGISTRY.register(name="toy_net")
class Net(nn.Module):
    def __init__(self, num_classes: int, width: int = 17, noisy: bool = True, branch: bool = False):
        super().__init__()
        extra = [nn.BatchNorm1d(width), nn.Dropout(0.2)] if noisy else []
        self.body = nn.Sequential(nn.Linear(6, width), *extra, nn.Tanh(), nn.Linear(width, width))
        self.rare = nn.Linear(width, width) if branch else None
        self.out = nn.Linear(width, num_classes)

    def forward(self, inputs):
        features = self.body(inputs)
        if self.rare is not None and inputs[0, 0] > 0.5:
            features = self.rare(features)
        return self.out(features.tanh())


@HOOK_REGISTRY.register(name="toy_memory")
class Memory(HookBase):
    """Feeds what it remembers, which differs by rank, back into training."""

    def __init__(self, ballast: int = 0):
        self.total = 0.0
        self.ballast = torch.zeros(ballast)

    def before_epoch(self):
        self.total += 0.5

    def before_step(self):
        mark_phase("step")
        fault(self.trainer.iter)

    def after_backward(self):
        for parameter in self.trainer.model.parameters():
            if parameter.grad is not None:
                parameter.grad *= 1 + 0.001 * sum(comm.all_gather(self.total))
                break

    def after_step(self):
        self.total += random.random() + np.random.rand()
        self.trainer.log("memory", self.total)

    def after_eval(self, results):
        self.total += 1

    def state_dict(self):
        return {"total": self.total, "ballast": self.ballast}

    def load_state_dict(self, state):
        self.total = state["total"]


@EVALUATOR_REGISTRY.register(name="toy_accuracy")
class Accuracy(GatheringEvaluator):
    def process(self, inputs, outputs):
        if signals.may_interrupt():  # the trial before the first step is no evaluation to stop in
            mark_phase("eval")
            fault("eval")
        super().process(inputs, outputs)

    def compute(self, outputs, targets):
        return {"accuracy": (outputs.argmax(1) == targets).double().mean().item()}
