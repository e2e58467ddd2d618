"""The sampler that HSIVI trains: a stack of Gaussian layers that share one network."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from toolkit_diffusion import Noise, per_sample


def time_grid(skip_type: str, points: int, steps: int = 1000) -> list[int]:
    """Return `points` rising times from 0. A sampler calls its network once for each gap."""
    if skip_type == "uniform":
        return [k * (steps // points) for k in range(points)]
    # On a fine grid, the first few times would round to the same value, giving a layer with no
    # noise. `max` keeps them apart.
    return [max(k, round(0.8 * steps * (k / (points - 1)) ** 2)) for k in range(points)]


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

    def __init__(
        self,
        network: nn.Module,
        alpha_bars: Tensor,
        times: list[int],
        shape: Sequence[int],
        eta: float,
        gamma_per_layer: bool = False,
        gamma_per_element: bool = False,
    ) -> None:
        super().__init__()
        self.network = network
        self.shape = tuple(shape)
        self.num_layers = len(times) - 1
        self.gamma_per_layer = gamma_per_layer
        gamma_shape = self.shape if gamma_per_element else ()
        if gamma_per_layer:
            gamma_shape = self.num_layers, *gamma_shape
        self.log_gamma = nn.Parameter(torch.zeros(gamma_shape or 1))

        # Each table has a row for each time, which broadcasts against a sample.
        alphas = alpha_bars[times].double().view(-1, *[1] * len(shape))
        spread = (1 - alphas).sqrt()
        base_std = eta * spread[:-1] / spread[1:] * (1 - alphas[1:] / alphas[:-1]).sqrt()
        kept = (spread[:-1] ** 2 - base_std**2).sqrt()
        # The tables are not saved, so that weights trained on one grid can start a run on another.
        self.times = nn.Buffer(torch.tensor(times), persistent=False)
        self.signal, self.spread, self.base_std, self.kept = (
            nn.Buffer(table.float(), persistent=False)
            for table in (alphas.sqrt(), spread, base_std, kept)
        )

    def forward(self, x: Tensor, k: Tensor, labels: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Compute the distribution of x_k given x_{k+1}.

        Args:
            x: The inputs x_{k+1}, a batch of B samples.
            k: Each sample's layer (B,).
            labels: The class indices (B,), if the network is conditional.

        Returns:
            The mean, in the shape of `x`, and a standard deviation that broadcasts against it.
        """
        noise = self.network(x, self.times[k + 1], labels).to(x.dtype)
        clean = (x - self.spread[k + 1] * noise) / self.signal[k + 1]
        log_gamma: Tensor = self.log_gamma
        if self.gamma_per_layer:
            # Unlike plain indexing, index_select sums its gradient in a fixed order on the CPU.
            log_gamma = log_gamma.index_select(0, k)
            log_gamma = per_sample(log_gamma, x) if log_gamma.ndim == 1 else log_gamma
        return self.signal[k] * clean + self.kept[k] * noise, self.base_std[k] * log_gamma.exp()

    @torch.no_grad()
    def sample(self, noise: Noise, labels: Tensor | None = None) -> Tensor:
        """Draw a batch with `num_layers` network calls. The last layer adds no noise.

        Args:
            noise: Returns new standard normal noise for B samples on each call.
            labels: The class indices (B,), if the network is conditional.

        Returns:
            The samples, in the shape of the noise.
        """
        x = noise()
        for layer in reversed(range(self.num_layers)):
            mean, std = self(x, self.times.new_full([len(x)], layer), labels)
            x = mean + std * noise() if layer else mean
        return x
