"""Lightning, with its default logger and progress bar."""

from typing import Any

import lightning
import torch
from torch.nn.functional import cross_entropy

from dev.benchmarks.trial import DEVICE, Clock, Trial
from dev.benchmarks.workloads import SGD, layout, model_for, peer_loader


class Classifier(lightning.LightningModule):
    def __init__(self, trial: Trial) -> None:
        super().__init__()
        self.model, self.clock, self.layout = model_for(trial), Clock(trial), layout(trial)

    def training_step(self, batch: Any, index: int) -> torch.Tensor:
        loss = cross_entropy(self.model(batch[0].to(memory_format=self.layout)), batch[1])
        self.log("loss", loss)
        return loss

    def on_train_batch_end(self, *args: Any) -> None:
        self.clock.tick()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), **SGD)


def train(trial: Trial) -> None:
    trainer = lightning.Trainer(
        accelerator=DEVICE, devices=1, max_epochs=1000, default_root_dir=trial.folder
    )
    trainer.fit(Classifier(trial), peer_loader(trial))
