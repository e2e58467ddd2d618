"""ImageFolder with the usual training transforms, up to uint8 crops. There is no model."""

from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from dev.benchmarks.trial import Clock, Trial
from dev.benchmarks.workloads import JPEG_BATCH


def train(trial: Trial) -> None:
    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
    dataset = datasets.ImageFolder(
        trial.data, transforms.Compose([*steps, transforms.PILToTensor()])
    )
    loader = DataLoader(dataset, JPEG_BATCH, shuffle=True, num_workers=trial.workers)
    clock = Clock(trial)
    for _ in loader:
        clock.tick()
