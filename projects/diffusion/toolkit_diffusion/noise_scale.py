"""The gradient noise scale (McCandlish et al., 2018), beyond which larger batches help little."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from toolkit.engine import HOOK_REGISTRY, HookBase
from toolkit.utils import UserError, comm

from .task import DiffusionTask


@dataclasses.dataclass
class NoiseScale:
    """The ratio of two moving averages: the gradient's variance and its squared mean."""

    decay: float = 0.9998
    signal: float = 0.0
    noise: float = 0.0

    def update(self, small: float, large: float, small_batch: float, large_batch: float) -> float:
        """Update the averages and return the noise scale.

        `small` is the mean squared norm of the small batches' gradients, and `large` is the squared
        norm of their average.
        """
        signal = (large_batch * large - small_batch * small) / (large_batch - small_batch)
        noise = (small - large) / (1 / small_batch - 1 / large_batch)
        self.signal = self.decay * self.signal + (1 - self.decay) * signal
        self.noise = self.decay * self.noise + (1 - self.decay) * noise
        return max(self.noise, 1e-8) / max(self.signal, 1e-8)


@HOOK_REGISTRY.register(name="gradient_noise_scale")
class GradientNoiseScale(HookBase):
    """Logs `gradient_noise_scale`, estimated from how the gradients of a step's chunks differ.

    A chunk is one process's part of one accumulation step, so a single process is enough if it
    accumulates. The value is in samples. The run is refused at its start if a step has only one
    chunk, or if it uses `DIFFUSION.STRATIFIED`, float16 or FSDP.

    Args:
        decay: The decay per step of the moving averages.

    Raises:
        ValueError: Unless 0 <= `decay` < 1.
    """

    def __init__(self, decay: float = 0.9998) -> None:
        if not 0 <= decay < 1:
            raise ValueError(f"decay must be from 0 to below 1, got {decay}")
        self.scale = NoiseScale(decay)
        self._squares: list[Tensor] = []

    def before_train(self) -> None:
        self._check()
        trained = (p for p in self.trainer.model.parameters() if p.requires_grad)
        self._handles = [parameter.register_hook(self._add_chunk) for parameter in trained]

    def _check(self) -> None:
        trainer, cfg, device = self.trainer, self.trainer.cfg, self.trainer.device.type
        with trainer.evaluating():
            dtype = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        obstacles = {
            "two processes, or SOLVER.ACCUMULATION_STEPS 2": self._chunks() < 2,
            "independent chunks: set DIFFUSION.STRATIFIED false": (
                isinstance(trainer.task, DiffusionTask) and cfg.DIFFUSION.STRATIFIED
            ),
            "unscaled gradients: set SOLVER.AMP.DTYPE bfloat16": dtype is torch.float16,
            "whole gradients: set DISTRIBUTED.FSDP false": cfg.DISTRIBUTED.FSDP,
        }
        for need, unmet in obstacles.items():
            if unmet:
                raise UserError(f"HOOKS: gradient_noise_scale needs {need}.")

    def _chunks(self) -> int:
        return self.trainer.plan.world_size * self.trainer.plan.accumulation_steps

    def _add_chunk(self, gradient: Tensor) -> None:
        """Called with one chunk's own gradient, which the trainer has weighted by its size."""
        plan = self.trainer.plan
        weight = plan.world_size * len(self.trainer.task.rows) / plan.batch_size
        self._squares.append(gradient.detach().float().square().sum() / weight**2)

    def after_backward(self) -> None:
        if not self._squares:  # a phase that does not train the model
            return
        plan, chunks = self.trainer.plan, self._chunks()
        inverse_sizes = sum(1 / (part.stop - part.start) for part in plan.chunks)
        local = torch.tensor([torch.stack(self._squares).sum().item(), inverse_sizes])
        small, inverse_size = (comm.all_reduce_sum(local) / chunks).tolist()
        self._squares = []
        gradients = [p.grad for p in self.trainer.model.parameters() if p.grad is not None]
        large = torch.nn.utils.get_total_norm(gradients).item() ** 2
        if math.isfinite(small + large):
            # A gradient's variance is proportional to 1 / size, so chunks of uneven size are
            # represented by the harmonic mean of their sizes.
            value = self.scale.update(small, large, 1 / inverse_size, plan.batch_size)
            self.trainer.log("gradient_noise_scale", value, "latest")

    def after_train(self) -> None:
        for handle in self._handles:
            handle.remove()

    def state_dict(self) -> dict[str, Any]:
        return {"signal": self.scale.signal, "noise": self.scale.noise}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scale.signal, self.scale.noise = state["signal"], state["noise"]
