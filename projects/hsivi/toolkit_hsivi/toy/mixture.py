"""The exact teacher of the eight Gaussians, which needs no training."""

from torch import Tensor, nn

from ..teachers import TEACHER_REGISTRY, Teacher, alpha_bars
from .points import GAUSSIAN_STD, gaussian_centres


@TEACHER_REGISTRY.register("eight_gaussians")
class MixtureTeacher(Teacher):
    """The exact noise prediction for the mixture of eight Gaussians, in closed form.

    Args:
        width: The width of the three hidden layers with which phi and f adjust the formula.
    """

    def __init__(self, width: int = 64) -> None:
        super().__init__(alpha_bars(), (2, 1, 1))
        self.centres = nn.Buffer(gaussian_centres(), persistent=False)
        self.width = width

    def forward(self, x: Tensor, t: Tensor, labels: Tensor | None = None) -> Tensor:
        points = x.flatten(1)
        signal, spread = self.levels(t, points)
        # A DDIM step divides errors by the signal level, so the adjustments are scaled by it.
        changes = signal * self.adjustments(points, t)
        shift, sharpness, pull, gain = changes.split([2, 1, 1, 1], dim=1)
        variance = (signal * GAUSSIAN_STD) ** 2 + spread**2
        # All centres are equally far from the origin, so only this term tells them apart.
        logits = sharpness.exp() * signal / variance * (points @ self.centres.T)
        offset = points - (1 + pull) * signal * (logits.softmax(dim=1) @ self.centres)
        return ((1 + gain) * (spread / variance * offset) + shift).view_as(x)

    def adjustments(self, points: Tensor, t: Tensor) -> Tensor:
        """Return the changes (B, 5) to the formula, which are zero for the teacher.

        They shift the result, sharpen the components' logits, pull their centres outwards, and
        add to the result's gain.
        """
        return points.new_zeros(len(points), 5)

    def student(self) -> nn.Module:
        return AdjustedMixture(self.width)


class AdjustedMixture(MixtureTeacher):
    """The exact formula, in which an MLP adjusts sharpness, pull and gain, and adds a shift.

    A student that copies a trained network starts with the data's structure in trainable weights.
    These adjustments make the formula's structure trainable too. With only an added shift, the MLP
    would have to learn the eight modes from scratch.
    """

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.point = nn.Linear(2, width)
        self.time = nn.Embedding(len(self.alpha_bars), width)
        self.hidden = nn.Sequential(
            nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()
        )
        self.head = nn.Linear(width, 5)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def adjustments(self, points: Tensor, t: Tensor) -> Tensor:
        return self.head(self.hidden(self.point(points) + self.time(t)))
