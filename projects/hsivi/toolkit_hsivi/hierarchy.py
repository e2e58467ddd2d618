"""The sampler that HSIVI trains: a stack of Gaussian layers that share one network."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from toolkit_diffusion import per_sample

NoisePredictor = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""(x, (B,) integer times, (B,) labels or None) -> the predicted noise, shaped like x."""


class LayerSample(NamedTuple):
    """x_k, and the noise prediction that is exact for it given x_{k+1}: z / gamma."""

    x: Tensor
    target: Tensor


class Hierarchy(nn.Module):
    """Layer k maps x_{k+1} to a Gaussian over x_k; the top x is standard normal.

    The mean is a DDIM step with the network's noise prediction. The standard deviation is DDIM's
    for this `eta`, times exp(`log_gamma`). So with the teacher as its network and `log_gamma` at
    its initial 0, this is exactly DDIM.

    Args:
        network: a `NoisePredictor`.
        alpha_bars: the teacher's whole schedule.
        times: the grid, rising. There is one layer, and one network call, fewer than points.
        shape: of one sample.
        gamma_per_layer: each layer has its own `log_gamma`.
        gamma_per_element: each element of a sample has its own `log_gamma`.
    """

    times: Tensor
    signal: Tensor
    spread: Tensor
    base_std: Tensor
    kept: Tensor

    def __init__(
        self,
        network: nn.Module,
        alpha_bars: Tensor,
        times: Sequence[int],
        shape: Sequence[int],
        eta: float,
        gamma_per_layer: bool = False,
        gamma_per_element: bool = False,
    ) -> None:
        super().__init__()
        self.network = network
        self.shape, self.num_layers = tuple(shape), len(times) - 1
        self.gamma_per_layer = gamma_per_layer
        gamma_shape = (self.num_layers,) * gamma_per_layer + self.shape * gamma_per_element
        self.log_gamma = nn.Parameter(torch.zeros(gamma_shape or (1,)))

        alphas = alpha_bars[list(times)].double()
        spread = (1 - alphas).sqrt()
        base_std = eta * spread[:-1] / spread[1:] * (1 - alphas[1:] / alphas[:-1]).sqrt()
        kept = (spread[:-1] ** 2 - base_std**2).sqrt()
        # Not saved, so that weights trained on one grid can start a run on another.
        self.register_buffer("times", torch.tensor(times), persistent=False)
        tables = {"signal": alphas.sqrt(), "spread": spread, "base_std": base_std, "kept": kept}
        for name, table in tables.items():
            self.register_buffer(name, table.float(), persistent=False)

    def gaussian(self, x: Tensor, k: Tensor, labels: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation of x_k given x = x_{k+1}, for the (B,) layers `k`."""
        noise = self.network(x, self.times[k + 1], labels).to(x.dtype)
        clean = (x - per_sample(self.spread[k + 1], x) * noise) / per_sample(self.signal[k + 1], x)
        mean = per_sample(self.signal[k], x) * clean + per_sample(self.kept[k], x) * noise
        log_gamma: Tensor = self.log_gamma
        if self.gamma_per_layer:
            # Unlike plain indexing, index_select sums its gradient in a fixed order on the CPU.
            log_gamma = log_gamma.index_select(0, k)
            log_gamma = per_sample(log_gamma, x) if log_gamma.ndim == 1 else log_gamma
        return mean, per_sample(self.base_std[k], x) * log_gamma.exp()

    def forward(self, x: Tensor, k: Tensor, z: Tensor, labels: Tensor | None = None) -> LayerSample:
        """Pass x = x_{k+1} through the layers `k` with the noise `z`."""
        mean, std = self.gaussian(x, k, labels)
        return LayerSample(mean + std * z, z * per_sample(self.spread[k], x) / std)

    @torch.no_grad()
    def inputs_of(
        self,
        k: Tensor,
        top: Tensor,
        labels: Tensor | None = None,
        noise_like: Callable[[Tensor], Tensor] = torch.randn_like,
    ) -> Tensor:
        """Run each row of `top` through the layers above its `k`, which gives its x_{k+1}.

        Keep `k` on the CPU, so that choosing the rows need not wait for a GPU.
        """
        x = top.clone()
        for layer in range(self.num_layers - 1, 0, -1):
            rows = (k < layer).nonzero()[:, 0].to(x.device, non_blocking=True)
            if len(rows):
                above, chosen = x[rows], None if labels is None else labels[rows]
                x[rows] = self(above, torch.full_like(rows, layer), noise_like(above), chosen).x
        return x

    @torch.no_grad()
    def sample(self, noise: Callable[[], Tensor], labels: Tensor | None = None) -> Tensor:
        """Draw a batch with `num_layers` network calls. The last layer adds no noise."""
        x = noise()
        for layer in reversed(range(self.num_layers)):
            mean, std = self.gaussian(x, torch.full((len(x),), layer, device=x.device), labels)
            x = mean + std * noise() if layer else mean
        return x

    def draw_layers(self, count: int) -> Tensor:
        """Random layers, on the CPU, in mirrored pairs so that high and low ones balance."""
        half = torch.randint(self.num_layers, (count // 2 + 1,))
        return torch.cat([half, self.num_layers - 1 - half])[:count]
