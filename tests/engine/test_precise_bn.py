import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from toolkit.config import get_cfg
from toolkit.data import DATASET_REGISTRY
from toolkit.engine import DefaultTrainer, load_task
from toolkit.tasks import TASK_REGISTRY, Task
from toolkit.utils import UserError

INPUTS = torch.randn(24, 3, generator=torch.Generator().manual_seed(0)) * 4 + 9


@DATASET_REGISTRY.register()
def off_centre():
    return TensorDataset(INPUTS)


@TASK_REGISTRY.register()
class Normed(Task):
    def __init__(self, cfg, info):
        super().__init__(cfg, info)
        self.model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))

    def loss(self, batch):
        return (self.model(batch[0]) - batch[0][:, :2]).square().mean()


def trainer(folder, *more):
    words = ["TASK.NAME", "Normed", "DATASETS.TRAIN", "off_centre", "OUTPUT_DIR", folder]
    words += ["SOLVER.IMS_PER_BATCH", 8, "SOLVER.MAX_ITER", 6, "DATALOADER.NUM_WORKERS", 0]
    words += ["TENSORBOARD.ENABLED", False, "MODEL.DEVICE", "cpu", "SOLVER.AMP.ENABLED", False]
    cfg = get_cfg()
    cfg.merge_from_list([*words, *more])
    return DefaultTrainer(cfg)


@pytest.mark.parametrize("ema", [False, True])
def test_the_saved_statistics_are_those_of_the_data_under_the_scored_weights(tmp_path, ema):
    hooks = ["HOOKS", [{"NAME": "precise_bn", "ARGS": {"steps": 3}}]]
    models = []
    for name, more in ("precise", hooks), ("plain", []):
        trainer(tmp_path / name, "EMA.ENABLED", ema, *more).train()
        models.append(load_task(tmp_path / name / "model_final.pth").model.cpu())
    (linear, norm), plain = models
    variance, mean = torch.var_mean(linear(INPUTS), 0, correction=0)
    torch.testing.assert_close((norm.running_mean, norm.running_var), (mean, variance))
    assert not torch.allclose(plain[1].running_mean, mean, rtol=0.1)
    assert all(map(torch.equal, models[0].parameters(), plain.parameters()))


def test_a_model_whose_norms_are_frozen_is_refused(tmp_path):
    with pytest.raises(UserError, match="trains no BatchNorm"):
        trainer(tmp_path, "HOOKS", ["precise_bn"], "SOLVER.FREEZE", ["1"]).train()
