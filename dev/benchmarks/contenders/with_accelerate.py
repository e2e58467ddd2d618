"""Accelerate."""

import torch
from accelerate import Accelerator
from torch.nn.functional import cross_entropy

from dev.benchmarks.trial import DEVICE, Clock, Trial
from dev.benchmarks.workloads import SGD, layout, model_for, peer_loader


def train(trial: Trial) -> None:
    accelerator, model, clock = Accelerator(cpu=DEVICE == "cpu"), model_for(trial), Clock(trial)
    optimizer = torch.optim.SGD(model.parameters(), **SGD)
    model, optimizer, loader = accelerator.prepare(model, optimizer, peer_loader(trial))
    while True:
        for images, labels in loader:
            optimizer.zero_grad()
            accelerator.backward(
                cross_entropy(model(images.to(memory_format=layout(trial))), labels)
            )
            optimizer.step()
            clock.tick()
