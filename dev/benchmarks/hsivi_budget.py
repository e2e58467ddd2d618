"""Measure whether HSIVI approaches its teacher in 784 dimensions as training gets longer.

The teacher is exact: a stationary Gaussian field with the power spectrum of Fashion-MNIST. The
Fréchet distance from it therefore has a closed form, and is almost zero for a perfect sampler. The
runs follow `hsivi/fashion_mnist`, with other learning rates for each student. The student `gains`
can express the teacher's distribution in five calls, and `conv` is a small network that all layers
and pixels share.

    python -m dev.benchmarks.hsivi_budget gains 1200 4800
"""

import argparse
import tempfile

import torch
from torch import Tensor, nn

from toolkit.config import load_config
from toolkit.data import DATASET_REGISTRY
from toolkit.engine import DefaultTrainer, load_task
from toolkit_hsivi import TEACHER_REGISTRY, Hierarchy, Teacher
from toolkit_hsivi.hierarchy import time_grid
from toolkit_hsivi.teachers import alpha_bars

SAMPLES = 2000
# The learning rates of phi and f for each student. The noise scales keep the recipe's rate.
RATES = {"gains": (1e-2, 2e-2), "conv": (3e-4, 4e-3)}
GAMMA_RATE = 1.2e-3
SETTINGS = {
    "HSIVI.DDIM_STEPS": "[]",
    "DATASETS.TEST": "[]",
    "DEMO.PERIOD": 0,
    "LOG_PERIOD": 1200,
    "TENSORBOARD.ENABLED": False,
}


def spectrum(images: Tensor) -> Tensor:
    """The mean square of each Fourier coefficient of (N, 1, H, W) images."""
    return torch.fft.fft2(images, norm="ortho").abs().square().mean(dim=(0, 1))


@TEACHER_REGISTRY.register(name="gaussian_field")
class GaussianField(Teacher):
    """The exact teacher of a Gaussian field (1, 28, 28) with Fashion-MNIST's power spectrum.

    Args:
        student: What phi and f add to the exact formula: `gains`, a factor for each frequency and
            layer, or `conv`, a small convolutional network.
    """

    power: Tensor

    def __init__(self, student: str = "gains") -> None:
        super().__init__(alpha_bars(), (1, 28, 28))
        self.kind = student
        images = DATASET_REGISTRY.get("fashion_mnist_sample_test")().images / 127.5
        images = images.reshape(-1, *self.shape)
        self.register_buffer("power", spectrum(images - images.mean(0)), persistent=False)

    def forward(self, x: Tensor, t: Tensor, labels: Tensor | None = None) -> Tensor:
        return torch.fft.irfft2(self.gain(x, t) * torch.fft.rfft2(x))

    def gain(self, x: Tensor, t: Tensor) -> Tensor:
        signal, spread = self.levels(t, x)
        return spread / (signal**2 * self.power[:, :15] + spread**2)

    def student(self) -> nn.Module:
        return RetunedField() if self.kind == "gains" else CorrectedField()


class RetunedField(GaussianField):
    """The exact formula, with a free factor for each frequency at each time of the grid."""

    def __init__(self) -> None:
        super().__init__()
        self.times = torch.tensor(time_grid("quad", 6))
        self.factors = nn.Parameter(torch.zeros(6, 1, 28, 15))

    def gain(self, x: Tensor, t: Tensor) -> Tensor:
        factors = self.factors.index_select(0, torch.bucketize(t, self.times))
        return super().gain(x, t) * (1 + self.levels(t, x)[0] * factors)


class CorrectedField(GaussianField):
    """The exact formula, plus a small convolutional network that all the layers share."""

    def __init__(self, width: int = 8) -> None:
        super().__init__()
        self.first, self.last = nn.Conv2d(2, width, 3, padding=1), nn.Conv2d(width, 1, 3, padding=1)
        self.time = nn.Embedding(len(self.alpha_bars), width)
        nn.init.zeros_(self.last.weight)
        self.last.bias = None

    def forward(self, x: Tensor, t: Tensor, labels: Tensor | None = None) -> Tensor:
        exact = super().forward(x, t)
        hidden = nn.functional.silu(self.first(torch.cat([x, exact], dim=1)))
        return exact + self.levels(t, x)[0] * self.last(hidden * self.time(t)[..., None, None])


def distance(sampler: Hierarchy, teacher: GaussianField) -> float:
    """The Fréchet distance from the teacher, frequency by frequency."""
    generator = torch.Generator().manual_seed(0)
    drawn = sampler.sample(lambda: torch.randn(SAMPLES, *teacher.shape, generator=generator))
    return float((spectrum(drawn).sqrt() - teacher.power.sqrt()).square().sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("student", choices=RATES)
    parser.add_argument("budgets", type=int, nargs="+", metavar="ITERATIONS")
    args, teacher = parser.parse_args(), GaussianField()
    for steps in 5, 10, 100:
        times = time_grid("quad", steps + 1)
        ddim = Hierarchy(teacher, teacher.alpha_bars, times, teacher.shape, eta=0)
        print(f"DDIM, {steps} calls: {distance(ddim, teacher):.3f}", flush=True)
    phi_rate, f_rate = RATES[args.student]
    shared = SETTINGS | {
        "HSIVI.TEACHER": f"{{NAME: gaussian_field, ARGS: {{student: {args.student}}}}}",
        "HSIVI.F_LR": f_rate,
        "SOLVER.BASE_LR": phi_rate,
        "SOLVER.LR_MULTIPLIERS": f"{{log_gamma: {GAMMA_RATE / phi_rate}}}",
        "MODEL.DEVICE": "cpu",
    }
    for budget in args.budgets:
        with tempfile.TemporaryDirectory() as folder:
            settings = shared | {"OUTPUT_DIR": folder, "SOLVER.MAX_ITER": budget}
            words = [str(word) for pair in settings.items() for word in pair]
            DefaultTrainer(load_config("hsivi/fashion_mnist", words)).train()
            sampler = load_task(f"{folder}/model_final.pth").model
        assert isinstance(sampler, Hierarchy)
        found = distance(sampler, teacher)
        print(f"HSIVI, 5 calls, {budget} iterations: {found:.3f}", flush=True)


if __name__ == "__main__":
    main()
