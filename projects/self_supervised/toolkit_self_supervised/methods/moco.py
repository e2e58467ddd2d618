"""MoCo v2 (Chen et al., 2020): pick out a teacher's key for an image from a queue of older keys.

As in MoCo v3, the loss is symmetric and the projector has BatchNorm.

If a key were normalised with the same batch statistics as its query, the model could recognise the
key by those statistics. The paper prevents this by shuffling the keys across GPUs. Here the keys
are encoded in `KEY_GROUPS` smaller groups instead.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit.config import CfgNode, Count, Positive
from toolkit.modeling import MomentumCopy
from toolkit.tasks import TASK_REGISTRY
from toolkit.utils import Info
from toolkit_self_supervised.layers import Mlp, full_precision, mean_over_pairs, over_views
from toolkit_self_supervised.memory import Queue
from toolkit_self_supervised.task import SelfSupervisedTask

KEY_GROUPS = 4


@full_precision
def info_nce(queries: Tensor, keys: Tensor, queue: Tensor, temperature: float) -> Tensor:
    """InfoNCE for `queries` (V, N, D), positive `keys` (W, N, D) and unit negatives (K, D)."""
    queries = F.normalize(queries, dim=2) / temperature
    positive = torch.einsum("vnd,wnd->vwn", queries, F.normalize(keys, dim=2))
    negative = (queries @ queue.T).logsumexp(2)
    return mean_over_pairs(F.softplus(negative[:, None] - positive))


@TASK_REGISTRY.register("moco")
class Moco(SelfSupervisedTask):
    """MoCo: learns to pick out a teacher's key for the same image from a queue of older keys.

    Args:
        cfg: the run's config.
        info: the facts about the training data that `describe` returned.
        temperature: divides the cosine similarities before the softmax.
        queue_size: the number of earlier keys that serve as negatives. A queue that is longer than
            the dataset causes a warning.
        momentum: the fraction of its weights that the teacher keeps in each step.
        hidden: the width of the projector's hidden layer.
        dim: the width of the embeddings that the projector puts out.

    Raises:
        ValueError: if a width is below 1, or a momentum is not from 0 to 1.
    """

    def __init__(
        self,
        cfg: CfgNode,
        info: Info,
        temperature: Positive = 0.2,
        queue_size: Count = 4096,
        momentum: float = 0.99,
        hidden: int = 512,
        dim: int = 128,
    ) -> None:
        super().__init__(cfg, info)
        self.temperature = temperature
        self.projector = Mlp(self.width, hidden, dim, standardize=True)
        self.teacher = MomentumCopy(self.model, self.projector, momentum=momentum)
        self.queue = Queue(queue_size, dim)

    def objective(self, embeddings: Tensor, large_views: list[Tensor]) -> Tensor:
        groups = zip(*(view.chunk(KEY_GROUPS) for view in large_views), strict=True)
        keys = torch.cat([over_views(self.teacher, group) for group in groups], dim=1)
        self.queue.offer(self.rows, keys[0])
        return info_nce(embeddings, keys, self.queue.value, self.temperature)
