"""The preconditioning and loss of Karras et al. (2022), around any network."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from .condition import NO_CONDITION, Condition

Weighting = Literal["karras", "soft-min-snr", "snr"]
Denoise = Callable[[Tensor, Tensor], Tensor]
"""A function from noisy images and their noise levels (B,) to estimates of the clean images."""


def per_sample(values: Tensor, like: Tensor) -> Tensor:
    """Reshape `values` (B,) to (B, 1, ..., 1), so that they broadcast against the batch `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def scalings(sigma: Tensor, sigma_data: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return c_skip, c_out and c_in, which give the network's input and target unit variance."""
    variance = sigma**2 + sigma_data**2
    return sigma_data**2 / variance, sigma * sigma_data * variance.rsqrt(), variance.rsqrt()


def loss_weight(weighting: Weighting, sigma: Tensor, sigma_data: float) -> Tensor:
    """The weight on the network's squared error. `snr` equals the plain noise-prediction loss."""
    variance = sigma**2 + sigma_data**2
    return {
        "karras": torch.ones_like(sigma),
        "soft-min-snr": (sigma * sigma_data / variance) ** 2,
        "snr": sigma_data**2 / variance,
    }[weighting]


class Denoiser(nn.Module):
    """Wraps a network F as the denoiser D(x, sigma) = c_skip x + c_out F(c_in x, sigma).

    Args:
        network: F, which is called with `(x, sigma, condition)` and returns a tensor like `x`.
        sigma_data: The standard deviation of the clean data.
        weighting: How the loss weights the noise levels. `snr` equals the noise-prediction loss.
        learned_variance: If true, F has one more output channel, whose mean is the log variance of
            the error. The loss is then a Gaussian negative log likelihood.
        channel_weights: A factor on the squared error of each image channel. If empty, all are 1.
    """

    channel_weights: Tensor | None

    def __init__(
        self,
        network: nn.Module,
        sigma_data: float,
        weighting: Weighting = "karras",
        learned_variance: bool = False,
        channel_weights: Sequence[float] = (),
    ) -> None:
        super().__init__()
        self.network = network
        self.sigma_data = sigma_data
        self.weighting = weighting
        self.learned_variance = learned_variance
        weights = torch.tensor(channel_weights)[:, None, None] if channel_weights else None
        self.register_buffer("channel_weights", weights, persistent=False)

    def forward(self, x: Tensor, sigma: Tensor, condition: Condition = NO_CONDITION) -> Tensor:
        """Estimate the clean images.

        Args:
            x: The noisy images (B, C, H, W).
            sigma: The standard deviation (B,) of the noise in each image.
            condition: The conditions of the B images.

        Returns:
            The estimates, in the shape of `x`.
        """
        skip, out, scale = scalings(per_sample(sigma, x), self.sigma_data)
        return skip * x + out * self._predict(scale * x, sigma, condition)[0]

    def loss(
        self, clean: Tensor, noise: Tensor, sigma: Tensor, condition: Condition = NO_CONDITION
    ) -> Tensor:
        """Compute the training loss of each image.

        Args:
            clean: The clean images (B, C, H, W).
            noise: Noise of unit variance, in the shape of `clean`.
            sigma: The noise levels (B,), by which `noise` is multiplied.
            condition: The conditions of the B images.

        Returns:
            The weighted losses (B,).
        """
        level = per_sample(sigma, clean)
        skip, out, scale = scalings(level, self.sigma_data)
        noisy = clean + level * noise
        prediction, log_variance = self._predict(scale * noisy, sigma, condition)
        error = (prediction - (clean - skip * noisy) / out).square()
        if self.channel_weights is not None:
            error = error * self.channel_weights
        error = error.flatten(1).mean(dim=1)
        if log_variance is not None:
            error = (error * torch.exp(-log_variance) + log_variance) / 2
        return loss_weight(self.weighting, sigma, self.sigma_data) * error

    def guided(
        self, condition: Condition, guidance: float = 1.0, interval: Sequence[float] = ()
    ) -> Denoise:
        """Return a denoising function for a sampler, with the condition and guidance bound to it.

        Args:
            condition: The conditions of the batch that will be sampled.
            guidance: The scale of classifier-free guidance. 0 ignores the condition, 1 is the plain
                conditional model, and larger values follow the condition more strongly.
            interval: Two noise levels. If given, only levels strictly between them are guided. The
                others get the plain conditional result, which saves a second network call.

        Returns:
            A function from noisy images and their noise levels (B,) to clean images.
        """

        def denoise(x: Tensor, sigma: Tensor) -> Tensor:
            conditional = self(x, sigma, condition)
            if guidance == 1 or not condition.can_guide:
                return conditional
            inside = (interval[0] < sigma) & (sigma < interval[1]) if interval else None
            if inside is not None and not inside.any():
                return conditional
            free = self(x, sigma, condition.dropped(torch.ones_like(sigma, dtype=torch.bool)))
            guided = free + guidance * (conditional - free)
            return guided if inside is None else guided.where(per_sample(inside, x), conditional)

        return denoise

    def _predict(
        self, x: Tensor, sigma: Tensor, condition: Condition
    ) -> tuple[Tensor, Tensor | None]:
        output = self.network(x, sigma, condition).to(x.dtype)
        if self.learned_variance:
            return output[:, :-1], output[:, -1].flatten(1).mean(dim=1)
        return output, None
