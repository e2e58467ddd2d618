"""The models and data of the table of ratios, which the toolkit and its peers share.

A trial's `workload` is a job and its size, such as `fit_tensors small`.
"""

import os
import socket
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from .trial import Trial

IMAGE_BATCH = 16
PREDICTION_BATCH = 32
CAUSAL_BATCH, CONTEXT = 4, 256
NEW_TOKENS = 32
SWEEP_RATES = [1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3, 1e-2, 2e-2]
SWEEP_EPOCHS = 5

# The width and the batch size.
MLP_SIZES = {"small": (128, 64), "large": (1024, 512)}
# The side of an image, and the arguments of the project's own U-Net.
SEGMENTERS: dict[str, tuple[int, dict[str, Any]]] = {
    "small": (64, {"widths": [16, 32, 64]}),
    "large": (192, {"widths": [32, 64, 128, 256]}),
}
DENOISERS: dict[str, tuple[int, dict[str, Any]]] = {
    "small": (16, {"channels": [32, 64], "depths": [1, 2]}),
    "large": (32, {"channels": [64, 128, 128], "depths": [2, 2, 2]}),
}
MASK_CLASSES = 4
SAMPLING_STEPS = 10


def mlp(size: str) -> nn.Module:
    width, _ = MLP_SIZES[size]
    hidden = [nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(width, 10))


def rows(count: int = 20_000) -> tuple[Tensor, Tensor]:
    inputs = torch.randn(count, 64, generator=torch.Generator().manual_seed(0))
    return inputs, inputs[:, :10].argmax(1)


class NumpyRows(Dataset[tuple[object, object]]):
    def __init__(self) -> None:
        self.inputs, self.labels = (each.numpy() for each in rows())

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[object, object]:
        return self.inputs[index], self.labels[index]


def _two_convolutions(inputs: int, outputs: int) -> nn.Module:
    layers: list[nn.Module] = []
    for width in inputs, outputs:
        layers += [nn.Conv2d(width, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs)]
        layers.append(nn.ReLU(inplace=True))
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = [32, 64, 128, 256]
        self.down = nn.ModuleList(map(_two_convolutions, [3, *widths], widths))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, 2) for w in widths[-2::-1])
        self.up = nn.ModuleList(_two_convolutions(2 * w, w) for w in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 4, 1)

    def forward(self, x: Tensor) -> Tensor:
        skipped = []
        for block in self.down[:-1]:
            skipped.append(block(x))
            x = nn.functional.max_pool2d(skipped[-1], 2)
        x = self.down[-1](x)
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([skipped.pop(), grow(x)], 1))
        logits: Tensor = self.head(x)
        return logits


def masks() -> tuple[Tensor, Tensor]:
    return torch.randn(128, 3, 96, 96), torch.randint(4, (128, 96, 96))


def become_two_ranks() -> None:
    """Fork, and give each process the environment that torchrun would."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    threads = max(len(os.sched_getaffinity(0)) // 2, 1)
    rank = "0" if os.fork() else "1"
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), OMP_NUM_THREADS=str(threads))
    torch.set_num_threads(threads)


def run_job(jobs: Mapping[str, Callable[[Trial, str], object]], trial: Trial) -> None:
    """Run a trial's job. One that no `Clock` ends is timed as a whole, and counts as one step."""
    job, size = trial.workload.split()
    started = time.monotonic()
    jobs[job](trial, size)
    trial.finish(1 / (time.monotonic() - started))
