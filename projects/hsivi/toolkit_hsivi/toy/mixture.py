"""The exact teacher of the eight Gaussians, which needs no training."""

from torch import Tensor, nn

from ..grid import alpha_bars
from ..teachers import TEACHER_REGISTRY, Teacher
from .points import GAUSSIAN_STD, gaussian_centres


@TEACHER_REGISTRY.register(name="eight_gaussians")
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
        return self.predict(x.flatten(1), t).view_as(x)

    def predict(
        self, x: Tensor, t: Tensor, sharpness: Tensor | float = 1.0, pull: Tensor | float = 1.0
    ) -> Tensor:
        """Predict the noise in points (B, 2).

        `sharpness` scales the logits of the mixture's components, and `pull` scales their centres.
        """
        signal, spread = self.levels(t, x)
        variance = (signal * GAUSSIAN_STD) ** 2 + spread**2
        # All centres are equally far from the origin, so only this term tells them apart.
        weights = (sharpness * signal / variance * (x @ self.centres.T)).softmax(dim=1)
        return spread / variance * (x - pull * signal * (weights @ self.centres))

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

    def forward(self, x: Tensor, t: Tensor, labels: Tensor | None = None) -> Tensor:
        points = x.flatten(1)
        # A DDIM step divides errors by the signal level, so the adjustments are scaled by it.
        changes = self.levels(t, points)[0] * self.head(
            self.hidden(self.point(points) + self.time(t))
        )
        shift, sharpness, pull, gain = changes.split([2, 1, 1, 1], dim=1)
        return ((1 + gain) * self.predict(points, t, sharpness.exp(), 1 + pull) + shift).view_as(x)
