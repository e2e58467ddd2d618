"""The sampler that HSIVI trains: a stack of Gaussian layers that share one network."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from toolkit_diffusion import per_sample

NoisePredictor = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""A function from x, integer times (B,) and labels (B,) or None to the noise predicted in x."""


class LayerSample(NamedTuple):
    """A layer's output x_k, and `target`, the exact noise prediction for x_k given x_{k+1}.

    The target is the layer's noise z, times the noise level of x_k over the layer's deviation.
    """

    x: Tensor
    target: Tensor


class Hierarchy(nn.Module):
    """A sampler of Gaussian layers, in which layer k maps x_{k+1} to a distribution over x_k.

    The input of the top layer is standard normal. A layer's mean is a DDIM step with the network's
    noise prediction. Its standard deviation is that of DDIM for this `eta`, times exp(`log_gamma`).
    With the teacher as its network and `log_gamma` at its initial value of 0, the sampler is
    therefore exactly DDIM.

    Args:
        network: Predicts the noise in x, given x, integer times (B,), and labels (B,) or None.
        alpha_bars: The teacher's whole schedule: the signal's share of the variance at each time.
        times: Rising indices into `alpha_bars`. There is one layer between each two neighbours.
        shape: The shape of one sample.
        eta: DDIM's eta, from 0 (no noise) to 1.
        gamma_per_layer: Whether each layer has its own `log_gamma`.
        gamma_per_element: Whether each element of a sample has its own `log_gamma`.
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
        gamma_shape = self.shape if gamma_per_element else ()
        if gamma_per_layer:
            gamma_shape = self.num_layers, *gamma_shape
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
        """Compute the distribution of x_k given x_{k+1}.

        Args:
            x: The inputs x_{k+1}, a batch of B samples.
            k: Each sample's layer (B,).
            labels: The class indices (B,), if the network is conditional.

        Returns:
            The mean, in the shape of `x`, and a standard deviation that broadcasts against it.
        """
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
        """Pass each sample of `x` through its layer in `k` (B,), with standard normal noise `z`.

        `z` has the shape of `x`. `labels` holds the class indices (B,), for a conditional network.

        Returns:
            The outputs `x`, and `target`, which is the exact noise prediction for each output given
            its input. Both have the shape of the input.
        """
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
        """Run each sample through the layers above its `k`, without gradients.

        Args:
            k: Each sample's layer (B,). Keep it on the CPU, so that choosing the rows for a layer
                does not wait for a GPU.
            top: Standard normal noise for B samples.
            labels: The class indices (B,), if the network is conditional.
            noise_like: Returns standard normal noise in the shape of its argument.

        Returns:
            Each sample's x_{k+1}, in the shape of `top`.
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
        """Draw a batch with `num_layers` network calls. The last layer adds no noise.

        Args:
            noise: Returns new standard normal noise for B samples on each call.
            labels: The class indices (B,), if the network is conditional.

        Returns:
            The samples, in the shape of the noise.
        """
        x = noise()
        for layer in reversed(range(self.num_layers)):
            mean, std = self.gaussian(x, torch.full((len(x),), layer, device=x.device), labels)
            x = mean + std * noise() if layer else mean
        return x

    def draw_layers(self, count: int) -> Tensor:
        """Draw `count` layer indices on the CPU, in mirrored pairs that balance high and low."""
        half = torch.randint(self.num_layers, (count // 2 + 1,))
        return torch.cat([half, self.num_layers - 1 - half])[:count]
