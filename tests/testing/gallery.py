"""Broken plugins for `toolkit check`, each beside its mended twin."""

import torch
import torch.nn.functional as F
import toy
from torch import nn

from toolkit.modeling import LOSS_REGISTRY
from toolkit.tasks import TASK_REGISTRY, Phase, SupervisedTask
from toolkit.utils import comm


@toy.HOOK_REGISTRY.register()
class LocalGradient(toy.HookBase):
    """Adds a gradient from this process's data, after the processes have averaged theirs."""

    def after_backward(self):
        self.trainer.model.out.bias.grad += self.penalty()

    def penalty(self):
        return 0.01 * self.trainer.batch[0].mean()


@toy.HOOK_REGISTRY.register()
class SharedGradient(LocalGradient):
    def penalty(self):
        return comm.all_reduce_sum(super().penalty()) / comm.get_world_size()


@TASK_REGISTRY.register()
class DetachedGather(SupervisedTask):
    """A contrastive loss whose negatives from other processes pass no gradient back."""

    def gather(self, features):
        parts = comm.all_gather(features.detach())
        parts[comm.get_rank()] = features
        return torch.cat(parts)

    def loss(self, batch):
        features = F.normalize(self.model(batch[0]))
        return (features @ self.gather(features).T).mul(5).logsumexp(1).mean()

    def phases(self):
        return [Phase("train", self.loss, splittable=False)]

    def build_evaluators(self, name, dataset, output_dir):
        return super().build_evaluators(name, dataset, output_dir)[:-1]  # without the mean loss


@TASK_REGISTRY.register()
class GatherWithGrad(DetachedGather):
    def gather(self, features):
        return comm.all_gather_with_grad(features)


@TASK_REGISTRY.register()
class SplitContrast(DetachedGather):
    """Right on two processes, but each chunk of a batch sees only its own negatives."""

    def gather(self, features):
        return features if comm.get_world_size() == 1 else comm.all_gather_with_grad(features)

    def phases(self):
        return [Phase("train", self.loss)]


@toy.MODEL_REGISTRY.register()
class SkippedLayer(toy.Net):
    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.forgotten = nn.Linear(3, 3)


@toy.MODEL_REGISTRY.register()
class UsedLayer(SkippedLayer):
    def forward(self, inputs):
        return self.forgotten(super().forward(inputs))


@toy.MODEL_REGISTRY.register()
class NoisyLayers(toy.Net):
    """Sound, although each of these depends on how a batch is split."""

    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.encoder = nn.TransformerEncoderLayer(6, 2, 8, dropout=0.3, batch_first=True)

    def forward(self, inputs):
        inputs = F.dropout(inputs, 0.3, self.training)
        return super().forward(self.encoder(inputs.view(-1, 1, 6))[:, 0])


@toy.MODEL_REGISTRY.register()
class AddedNoise(toy.Net):
    def forward(self, inputs):
        return super().forward(inputs + torch.randn_like(inputs) * self.training)


@LOSS_REGISTRY.register()
class Miscounted(nn.Module):
    """A mean over some of the samples, which claims to be one over all of them."""

    def count(self, targets):
        return len(targets)

    def forward(self, outputs, targets):
        losses = F.cross_entropy(outputs, targets, reduction="none") * (targets > 0)
        return losses.sum() / (targets > 0).sum().clamp(min=1)


@LOSS_REGISTRY.register()
class Counted(Miscounted):
    def count(self, targets):
        return (targets > 0).sum()
