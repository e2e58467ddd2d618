"""Our GPT in a bare loop with nanoGPT's CPU settings: random windows, clipping and AdamW."""

from pathlib import Path

import torch
from torch.nn.functional import cross_entropy

from dev.benchmarks.trial import DEVICE, Clock, Trial
from dev.benchmarks.workloads import tuned
from toolkit_language import GPT

BATCH, CONTEXT = 12, 64


def train(trial: Trial) -> None:
    codes = torch.frombuffer(bytearray(Path(trial.data).read_bytes()), dtype=torch.uint8)
    characters, tokens = codes.unique(return_inverse=True)
    model, clock = tuned(GPT(len(characters), CONTEXT).to(DEVICE), trial), Clock(trial)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == rank], "weight_decay": decay}
        for rank, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, 1e-3, (0.9, 0.99), fused=DEVICE == "cuda")
    while True:
        starts = torch.randint(len(tokens) - CONTEXT, (BATCH, 1))
        windows = tokens[starts + torch.arange(CONTEXT + 1)].to(DEVICE)
        optimizer.zero_grad()
        cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        clock.tick()
