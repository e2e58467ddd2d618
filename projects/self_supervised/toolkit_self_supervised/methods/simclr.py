"""SimCLR (Chen et al., 2020): pick out an image's other views from the rest of the batch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit.config import CfgNode, Positive
from toolkit.tasks import TASK_REGISTRY
from toolkit.utils import Info, comm
from toolkit_self_supervised.layers import Mlp, full_precision, mean_over_pairs
from toolkit_self_supervised.task import SelfSupervisedTask


@full_precision
def nt_xent(embeddings: Tensor, rows: range, temperature: float) -> Tensor:
    """The NT-Xent loss of `embeddings` (V, N, D), with negatives from all processes.

    `rows` are the positions of this process's N images among the B images of the whole batch.
    """
    own = F.normalize(embeddings, dim=2)
    whole = comm.all_gather_with_grad(own.transpose(0, 1))
    logits = torch.einsum("vnd,bwd->vwnb", own / temperature, whole)
    same_image = logits.diagonal(rows.start, 2, 3)  # (V, V, N)
    itself = torch.zeros_like(logits, dtype=torch.bool)
    itself.diagonal(rows.start, 2, 3).diagonal().fill_(True)
    totals = logits.masked_fill(itself, -torch.inf).logsumexp((1, 3))
    return mean_over_pairs(totals[:, None] - same_image)


@TASK_REGISTRY.register("simclr")
class Simclr(SelfSupervisedTask):
    """SimCLR: learns to pick out an image's other views from the rest of the batch.

    The loss compares the images of all processes, so gradient accumulation is refused.

    Args:
        cfg: the run's config.
        info: the facts about the training data that `describe` returned.
        temperature: divides the cosine similarities before the softmax.
        hidden: the width of the projector's hidden layer.
        dim: the width of the embeddings that the projector puts out.

    Raises:
        ValueError: if a width is below 1.
    """

    splittable = False

    def __init__(
        self,
        cfg: CfgNode,
        info: Info,
        temperature: Positive = 0.2,
        hidden: int = 512,
        dim: int = 128,
    ) -> None:
        super().__init__(cfg, info)
        self.temperature = temperature
        self.projector = Mlp(self.width, hidden, dim)

    def objective(self, embeddings: Tensor, large_views: list[Tensor]) -> Tensor:
        return nt_xent(embeddings, self.rows, self.temperature)
