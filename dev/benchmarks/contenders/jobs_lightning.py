"""The job `fit_tensors` in Lightning, with its default logger and progress bar."""

from typing import Any

import lightning
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from dev.benchmarks import jobs
from dev.benchmarks.trial import DEVICE, Clock, Trial


class Classifier(lightning.LightningModule):
    def __init__(self, trial: Trial, size: str) -> None:
        super().__init__()
        self.model, self.clock = jobs.mlp(size), Clock(trial)

    def training_step(self, batch: Any, index: int) -> torch.Tensor:
        return cross_entropy(self.model(batch[0]), batch[1])

    def on_train_batch_end(self, *args: Any) -> None:
        self.clock.tick()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), fused=True)


def train(trial: Trial) -> None:
    _, size = trial.workload.split()
    loader = DataLoader(TensorDataset(*jobs.rows()), jobs.MLP_SIZES[size][1], shuffle=True)
    trainer = lightning.Trainer(
        accelerator=DEVICE, devices=1, max_epochs=1000, default_root_dir=trial.folder
    )
    trainer.fit(Classifier(trial, size), loader)
