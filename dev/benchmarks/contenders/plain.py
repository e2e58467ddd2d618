"""A PyTorch loop with DataLoader and torchvision's transforms."""

import torch
from torch.nn.functional import cross_entropy

from dev.benchmarks.trial import DEVICE, Clock, Trial
from dev.benchmarks.workloads import SGD, layout, model_for, peer_loader


def train(trial: Trial) -> None:
    model, loader, clock = model_for(trial), peer_loader(trial), Clock(trial)
    optimizer = torch.optim.SGD(model.parameters(), **SGD)
    while True:
        for images, labels in loader:
            images = images.to(DEVICE, non_blocking=True, memory_format=layout(trial))
            optimizer.zero_grad()
            cross_entropy(model(images), labels.to(DEVICE, non_blocking=True)).backward()
            optimizer.step()
            clock.tick()
