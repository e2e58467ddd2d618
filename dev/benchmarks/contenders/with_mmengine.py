"""mmengine's Runner, with its default hooks."""

from typing import Any

from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.runner import Runner
from torch.nn.functional import cross_entropy

from dev.benchmarks.trial import Clock, Trial
from dev.benchmarks.workloads import SGD, layout, model_for, peer_loader


class Classifier(BaseModel):
    def __init__(self, trial: Trial) -> None:
        super().__init__()
        self.model, self.layout = model_for(trial), layout(trial)

    def forward(self, images: Any, labels: Any, mode: str) -> dict[str, Any]:
        return {"loss": cross_entropy(self.model(images.to(memory_format=self.layout)), labels)}


class Timed(Hook):
    def __init__(self, trial: Trial) -> None:
        self.clock = Clock(trial)

    def after_train_iter(self, *args: Any, **kwargs: Any) -> None:
        self.clock.tick()


def train(trial: Trial) -> None:
    Runner(
        model=Classifier(trial),
        work_dir=trial.folder,
        train_dataloader=peer_loader(trial),
        optim_wrapper={"optimizer": {"type": "SGD", **SGD}},
        train_cfg={"by_epoch": True, "max_epochs": 1000},
        custom_hooks=[Timed(trial)],
    ).train()
