"""The bare model stepping on one resident batch, with our tuning but torch's own kernels."""

import torch
from torch.nn.functional import cross_entropy

from dev.benchmarks.trial import DEVICE, Clock, Trial
from dev.benchmarks.workloads import SGD, build_model, peer_loader, tuned
from toolkit.config import get_cfg
from toolkit.engine import default_setup
from toolkit.solver import OPTIMIZER_REGISTRY


def train(trial: Trial) -> None:
    default_setup(get_cfg())
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    model, clock = tuned(build_model(trial.workload).to(DEVICE), trial), Clock(trial)
    optimizer = OPTIMIZER_REGISTRY.get("sgd")(model.parameters(), **SGD)
    images, labels = (tensor.to(DEVICE) for tensor in next(iter(peer_loader(trial))))
    if images.ndim == 4:
        images = images.to(memory_format=torch.channels_last)
    while True:
        optimizer.zero_grad()
        cross_entropy(model(images), labels).backward()
        optimizer.step()
        clock.tick()
