"""A plugin whose weights are large enough to be deferred, and whose evaluation is irregular."""

import torch
import torch.distributed as dist
from torch import nn

from toolkit.engine import HOOK_REGISTRY, HookBase
from toolkit.engine.parallel import meta_build, on_demand
from toolkit.modeling import MODEL_REGISTRY

# Both limits are as good as nothing for a model that is really large.
on_demand.KEPT_BYTES = meta_build.WORTH_A_WARNING = 0


@MODEL_REGISTRY.register(name="wide_net")
class WideNet(nn.Module):
    """No rank count divides its rows, and `gain` leaves some ranks with none."""

    def __init__(self, num_classes: int, width: int = 131, by_numpy: bool = False):
        super().__init__()
        self.first = nn.Linear(6, width)
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(4))
        self.blocks[3].weight = self.blocks[2].weight
        self.gain = nn.Parameter(torch.ones(1, width))
        self.out = nn.Linear(width, num_classes)
        nn.init.orthogonal_(self.blocks[0].weight)
        nn.init.trunc_normal_(self.blocks[1].weight, std=0.1)
        self.register_buffer("mixer", torch.randn(width, width) / 12, persistent=False)
        if by_numpy:
            self.blocks[1].weight.detach().numpy()[0] = 0

    def forward(self, inputs):
        features = self.first(inputs) @ self.mixer
        for block in self.blocks:
            features = features + block(features).tanh()
        return self.out(features * self.gain)


@HOOK_REGISTRY.register(name="irregular")
class Irregular(HookBase):
    """Uses the model a different number of times on each rank, and changes a weight meanwhile."""

    def after_epoch(self):
        model, rank = self.trainer.model, dist.get_rank() if dist.is_initialized() else 0
        with self.trainer.evaluating():
            total = sum(model(torch.ones(1, 6)).sum() for _ in range(3 - rank)) / (3 - rank)
            if dist.is_initialized():
                dist.all_reduce(total)
                total /= dist.get_world_size()
            if rank == 0:
                bias = model.out.bias.clone()
                model.out.bias.data.add_(1)
                total += model(torch.ones(1, 6)).sum() + sum(p.norm() for p in model.parameters())
                model.out.bias.copy_(bias)
        if rank == 0:
            with open(self.trainer.output_dir / "irregular.txt", "a") as file:
                print(float(total), file=file)
