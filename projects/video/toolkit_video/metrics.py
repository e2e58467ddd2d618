"""How well the frames of a clip agree with each other, and means of such scores."""

import math
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional as F

from toolkit.evaluation import MeansEvaluator

_REACH = 2
_LONGEST_SIDE = 64


class ClipScores(MeansEvaluator):
    """The mean of each score that the task's `inference` gives, over the clips that have it."""

    lower_is_better = ("loss", "loss_unhinted", "loss_2d", "loss_unhinted_2d")
    higher_is_better = ("consistency", "hint_match")


def correlation(first: Tensor, second: Tensor) -> Tensor:
    """Pearson's correlation of pictures (..., C, H, W); 0 if one of them is flat."""
    first, second = (x.flatten(-3) - x.flatten(-3).mean(-1, keepdim=True) for x in (first, second))
    return F.cosine_similarity(first, second, dim=-1)


def consistency(clips: Tensor) -> dict[str, Tensor]:
    """Return two scores for each clip of (B, F, C, H, W), averaged over successive frame pairs.

    F must be at least 2. `consistency` is a pair's correlation at the whole-frame shift, of up to
    two pixels each way, that aligns the frames best. `motion` is the length of that shift, which
    exposes a still clip that would otherwise score perfectly. Frames are first reduced to at most
    64 pixels a side.
    """
    factor = math.ceil(max(clips.shape[-2:]) / _LONGEST_SIDE)
    clips = F.avg_pool3d(clips.float(), (1, factor, factor), ceil_mode=True)
    reach = range(-_REACH, _REACH + 1)
    shifts = sorted(product(reach, reach), key=lambda shift: math.hypot(*shift))
    scores = [
        correlation(_overlap(clips[:, :-1], -dy, -dx), _overlap(clips[:, 1:], dy, dx))
        for dy, dx in shifts
    ]
    best, choice = torch.stack(scores).nan_to_num().max(dim=0)  # Ties go to the shortest shift.
    lengths = torch.tensor(shifts).float().norm(dim=1)
    return {"consistency": best.mean(1), "motion": lengths[choice].mean(1)}


def _overlap(x: Tensor, dy: int, dx: int) -> Tensor:
    height, width = x.shape[-2:]
    return x[..., max(dy, 0) : height + min(dy, 0), max(dx, 0) : width + min(dx, 0)]
