"""Training a Karras teacher on points in the plane."""

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from toolkit.config import CfgNode
from toolkit.data import BatchPlan, DatasetLike, MapLoader, TrainLoader
from toolkit.modeling import MODEL_REGISTRY
from toolkit.tasks import TASK_REGISTRY
from toolkit.utils import Info, UserError
from toolkit_diffusion import Condition, DiffusionTask

from .points import ToyPoints


@MODEL_REGISTRY.register("point_mlp")
class PointMlp(nn.Module):
    """A diffusion network for points, on random Fourier features of the point and noise level.

    Points are shaped (B, 2, 1, 1), like images of one pixel. Conditions are ignored.

    Args:
        out_channels: The number of outputs, which the task supplies.
        width: The width of the hidden layers.
        depth: The number of hidden layers.
        frequency: The standard deviation of the Fourier features' frequencies.
    """

    def __init__(
        self, out_channels: int, width: int = 96, depth: int = 3, frequency: float = 3.0
    ) -> None:
        super().__init__()
        self.projection = nn.Buffer(frequency * torch.randn(3, width // 2))
        self.hidden = nn.Sequential()
        for inputs in [3 + width // 2 * 2] + [width] * (depth - 1):
            self.hidden.extend([nn.Linear(inputs, width), nn.SiLU()])
        self.head = nn.Linear(width, out_channels)

    def forward(self, x: Tensor, sigma: Tensor, condition: Condition) -> Tensor:
        inputs = torch.cat([x.flatten(1), sigma.log()[:, None] / 4], dim=1)
        angles = inputs @ self.projection
        features = torch.cat([inputs, angles.sin(), angles.cos()], dim=1)
        return self.head(self.hidden(features))[:, :, None, None]


@TASK_REGISTRY.register("toy_diffusion")
class ToyDiffusionTask(DiffusionTask):
    """The diffusion task on a `toy_points` dataset."""

    @classmethod
    def describe(cls, cfg: CfgNode, dataset: DatasetLike) -> Info:
        if not isinstance(dataset, ToyPoints):
            raise UserError("The task toy_diffusion needs one toy_points in DATASETS.TRAIN.")
        sigma_data = cfg.DIFFUSION.SIGMA_DATA
        if sigma_data == "auto":
            sigma_data = round(float(dataset.points.numpy().std(dtype=float)), 4)
        return {"in_channels": 2, "image_size": [1, 1], "sigma_data": sigma_data}

    def build_train_loader(self, dataset: ToyPoints, plan: BatchPlan) -> TrainLoader:  # type: ignore[override]
        unlabelled = TensorDataset(dataset.points, torch.full((len(dataset),), -1))
        return MapLoader(unlabelled, plan, self.build_sampler(dataset))
