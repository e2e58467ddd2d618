"""The trials of the table's sweep, one after another in one process."""

import torch
from torch.nn.functional import cross_entropy

from dev.benchmarks import jobs

if __name__ == "__main__":
    inputs, labels = jobs.rows()
    for rate in jobs.SWEEP_RATES:
        model = jobs.mlp("small")
        optimizer = torch.optim.AdamW(model.parameters(), rate)
        for _ in range(jobs.SWEEP_EPOCHS):
            for rows in torch.randperm(len(labels)).split(64):
                optimizer.zero_grad()
                cross_entropy(model(inputs[rows]), labels[rows]).backward()
                optimizer.step()
