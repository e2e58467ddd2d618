"""The models, data and mathematics that all contenders share."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from .trial import DEVICE, Trial

BATCH = 128
JPEG_BATCH = 32
PADDING = 4
MEAN, STD = 0.286, 0.353
SGD: dict[str, Any] = {"lr": 0.01, "momentum": 0.9, "nesterov": True, "weight_decay": 5e-4}


class Empty(nn.Module):
    """Next to no work, so that a step is all engine."""

    def __init__(self, size: int = 10) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(size))

    def forward(self, images: Tensor) -> Tensor:
        return self.weight[:10].expand(len(images), 10)


def build_model(workload: str) -> nn.Module:
    if workload == "convnet":
        return nn.Sequential(
            *(nn.Conv2d(1, 16, 3, stride=2, padding=1), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(32 * 7 * 7, 10)),
        )
    if workload == "pooled":
        return nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(32 * 7 * 7, 10)),
        )
    if workload == "pooled_norm":
        return nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.MaxPool2d(2), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, padding=1), nn.MaxPool2d(2), nn.BatchNorm2d(32), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(32 * 7 * 7, 10)),
        )
    if workload == "empty":
        return Empty()
    if workload == "ballast":
        return Empty(50_000_000)  # 400 MB with its momentum
    if workload == "wide":
        layers = [nn.Linear(2048, 2048) for _ in range(12)]
        return nn.Sequential(nn.Flatten(), nn.Linear(784, 2048), *layers, nn.Linear(2048, 10))
    from toolkit.modeling import MODEL_REGISTRY

    options = {"depth": 50, "stem": "imagenet"} if workload == "resnet50" else {"depth": 20}
    model: nn.Module = MODEL_REGISTRY.get("resnet")(num_classes=10, in_channels=1, **options)
    return model


def layout(trial: Trial) -> torch.memory_format:
    return torch.channels_last if trial.channels_last else torch.preserve_format


def tuned(model: nn.Module, trial: Trial) -> nn.Module:
    """Make a peer's model compute in bfloat16, and compile it, as far as the trial asks."""
    plain = model.forward

    def in_bfloat16(inputs: Tensor) -> Any:
        with torch.autocast(DEVICE, torch.bfloat16):
            return plain(inputs).float()

    if trial.bfloat16:
        model.forward = in_bfloat16
    if trial.compiled:
        model.forward = torch.compile(model.forward)
    return model


def model_for(trial: Trial) -> nn.Module:
    model: Any = build_model(trial.workload)
    torch.backends.cudnn.benchmark = trial.channels_last  # a tuned peer has both
    placed: nn.Module = model.to(DEVICE, memory_format=layout(trial))
    return tuned(placed, trial)


class PerSample(Dataset[tuple[Tensor, int]]):
    """What torchvision's FashionMNIST does: a PIL image, then the transforms."""

    def __init__(self, path: str) -> None:
        with np.load(path) as arrays:
            self.images, self.labels = arrays["images"], arrays["labels"]
        self.transform = transforms.Compose(
            [
                transforms.RandomCrop(self.images.shape[-1], padding=PADDING),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
                transforms.Normalize(MEAN, STD),
            ]
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.images[index])), int(self.labels[index])


class OneBatch:
    """A ready batch without end, for timing an engine alone."""

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        batch = torch.zeros(BATCH, 1, device=DEVICE), torch.zeros(BATCH, device=DEVICE).long()
        while True:
            yield batch


def peer_loader(trial: Trial) -> Any:
    if trial.workload == "empty":
        return OneBatch()
    return DataLoader(
        PerSample(trial.data),
        BATCH,
        shuffle=True,
        drop_last=True,
        num_workers=trial.workers,
        persistent_workers=trial.workers > 0,
        pin_memory=trial.workers > 0 and DEVICE == "cuda",
    )
