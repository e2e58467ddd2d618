"""The preconditioning and loss of Karras et al. (2022), around any network."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from toolkit.config import CfgNode, build_component
from toolkit.modeling import MODEL_REGISTRY
from toolkit.utils import Settings

from .condition import NO_CONDITION, Condition

Denoise = Callable[[Tensor, Tensor], Tensor]
"""A function from noisy images and their noise levels (B,) to estimates of the clean images."""


def per_sample(values: Tensor, like: Tensor) -> Tensor:
    """Reshape `values` (B,) to (B, 1, ..., 1), so that they broadcast against the batch `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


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
        weighting: Literal["karras", "soft-min-snr", "snr"] = "karras",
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
        skipped, out, output = self._precondition(x, sigma, condition)
        return skipped + out * output[:, : x.shape[1]]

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
        noisy = clean + per_sample(sigma, clean) * noise
        skipped, out, output = self._precondition(noisy, sigma, condition)
        error = (output[:, : clean.shape[1]] - (clean - skipped) / out).square()
        if self.channel_weights is not None:
            error = error * self.channel_weights
        error = error.flatten(1).mean(1)
        if self.learned_variance:
            log_variance = output[:, -1].flatten(1).mean(1)
            error = (error * (-log_variance).exp() + log_variance) / 2
        data = self.sigma_data
        variance = sigma**2 + data**2
        weights = {"snr": data**2 / variance, "soft-min-snr": (sigma * data / variance) ** 2}
        return error if self.weighting == "karras" else weights[self.weighting] * error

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
            lowest, highest = interval or (0, torch.inf)
            inside = (lowest < sigma) & (sigma < highest)
            if interval and not inside.any():
                return conditional
            free = self(x, sigma, condition.dropped(inside))
            return torch.where(
                per_sample(inside, x), free + guidance * (conditional - free), conditional
            )

        return denoise

    def _precondition(self, x: Tensor, sigma: Tensor, condition: Condition) -> tuple[Tensor, ...]:
        """Return c_skip x, c_out and F's output. F's input and target then have unit variance."""
        level = per_sample(sigma, x)
        data = self.sigma_data
        variance = level**2 + data**2
        skipped = data**2 / variance * x
        scale = variance.rsqrt()
        return skipped, level * data * scale, self.network(scale * x, sigma, condition).to(x.dtype)


def build_denoiser(cfg: CfgNode, blueprint: Settings) -> Denoiser:
    """Build an untrained denoiser from a blueprint, such as `DiffusionTask.blueprint`.

    Args:
        cfg: The config, which is offered to the network.
        blueprint: A dict with three entries. `network` has the `NAME` and `ARGS` of a registered
            model. `facts` has the arguments that are offered to that model, including `image_size`.
            `denoiser` has the other arguments of `Denoiser`.

    Returns:
        The denoiser, with newly initialised weights.

    Raises:
        UserError: If the model is not registered or refuses its arguments.
    """
    facts = {**blueprint["facts"], "image_size": tuple(blueprint["facts"]["image_size"])}
    network = build_component(MODEL_REGISTRY, blueprint["network"], "MODEL", cfg=cfg, **facts)
    return Denoiser(network, **blueprint["denoiser"])
