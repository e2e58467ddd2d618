"""Momentum copies under the trainer, and classifiers without their heads."""

import math

import pytest
import torch
from torch import nn

from toolkit.checkpoint.weights import fit_weights
from toolkit.config import get_cfg
from toolkit.engine import DefaultTrainer, HookBase
from toolkit.modeling import MODEL_REGISTRY, MomentumCopy, forward_features, without_head
from toolkit.tasks import Phase, Task


def network():
    return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))


class Distilling(Task):
    needs_data = False

    def __init__(self, cfg, info):
        super().__init__(cfg, info)
        self.model = network()
        self.teacher = MomentumCopy(self.model, momentum=0.5, final_momentum=1).eval()

    def loss(self, count):
        inputs = torch.randn(count, 2)
        return (self.model(inputs) - self.teacher(inputs) - inputs[:, :1]).square().mean()

    def phases(self):
        return [Phase("train", self.loss, every=2)]


def floats(module):
    return torch.cat([v.flatten() for v in module.state_dict().values() if v.is_floating_point()])


class Recording(HookBase):
    def before_train(self):
        self.students = []

    def after_step(self):
        self.students.append(floats(self.trainer.model))


class Trainer(DefaultTrainer):
    @classmethod
    def task_class(cls, cfg):
        return Distilling

    @classmethod
    def build_task(cls, cfg, info):
        return Distilling(cfg, info)

    def build_hooks(self):
        self.recording = Recording()
        return [self.recording, *super().build_hooks()]


def test_the_copy_starts_from_the_loaded_weights_and_moves_only_when_they_do(tmp_path):
    start, cfg = network(), get_cfg()
    torch.save(start.state_dict(), tmp_path / "start.pth")
    cfg.merge_from_list(["MODEL.WEIGHTS", tmp_path / "start.pth", "OUTPUT_DIR", tmp_path / "run"])
    cfg.merge_from_list(["SOLVER.MAX_ITER", 6, "TENSORBOARD.ENABLED", False])
    trainer = Trainer(cfg)
    trainer.train()
    expected = floats(start)
    for step in 1, 3, 5:
        momentum = 1 - 0.25 * (1 + math.cos(math.pi * step / 6))
        expected = momentum * expected + (1 - momentum) * trainer.recording.students[step]
    torch.testing.assert_close(floats(trainer.task.teacher), expected)
    assert not torch.allclose(expected, floats(start), atol=1e-3)


def test_a_momentum_out_of_range_is_named():
    with pytest.raises(ValueError, match="final_momentum must be from 0 to 1"):
        MomentumCopy(network(), final_momentum=2)


@pytest.mark.parametrize("name", ["convnet", "timm/test_resnet", "torchvision/squeezenet1_1"])
def test_a_model_without_its_head_gives_features_and_loads_under_a_new_one(name):
    if name.startswith("timm/"):
        pytest.importorskip("timm")
    options = {"pretrained": False} if "/" in name else {}
    model, other = (MODEL_REGISTRY.get(name)(num_classes=n, **options).eval() for n in (2, 5))
    images = torch.randn(2, 3, 32, 32)
    features = forward_features(model, images).embedding
    torch.testing.assert_close(without_head(model)(images), features)
    fit_weights(other, model.state_dict(), "backbone", allow_new_head=True)
    torch.testing.assert_close(forward_features(other, images).embedding, features)
