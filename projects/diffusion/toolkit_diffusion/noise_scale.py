"""The gradient noise scale (McCandlish et al., 2018), beyond which larger batches help little."""

import math
from functools import partial

import torch
from torch import Tensor, nn

from toolkit.engine import HOOK_REGISTRY, HookBase
from toolkit.utils import UserError, comm

from .task import DiffusionTask


@HOOK_REGISTRY.register("gradient_noise_scale")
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
        # These are moving averages of the gradient's squared mean and of its variance.
        self.decay = decay
        self.averages = {"signal": 0.0, "noise": 0.0}
        self._squares: dict[tuple[str, int], Tensor] = {}

    def before_train(self) -> None:
        trainer = self.trainer
        cfg = trainer.cfg
        self._chunks = trainer.plan.world_size * trainer.plan.accumulation_steps
        is_scaled = trainer.runtime.amp_dtype is torch.float16
        is_stratified = isinstance(trainer.task, DiffusionTask) and cfg.DIFFUSION.STRATIFIED
        if self._chunks < 2 or is_stratified or is_scaled or cfg.DISTRIBUTED.FSDP:
            raise UserError(
                "HOOKS: gradient_noise_scale compares the whole, unscaled gradients of independent "
                "chunks. It needs two processes or SOLVER.ACCUMULATION_STEPS 2, "
                "DIFFUSION.STRATIFIED false, no float16 and no FSDP."
            )
        self._handles = [
            parameter.register_hook(partial(self._add_chunk, name))
            for name, parameter in trainer.model.named_parameters()
            if parameter.requires_grad
        ]

    def _add_chunk(self, parameter: str, gradient: Tensor) -> None:
        """Called with one chunk's own gradient, which the trainer has weighted by its size."""
        plan = self.trainer.plan
        rows = self.trainer.task.rows
        weight = plan.world_size * len(rows) / plan.batch_size
        # The trainer's trials before the first step call this too, and the step replaces them.
        self._squares[parameter, rows.start] = gradient.detach().float().square().sum() / weight**2

    def after_backward(self) -> None:
        if not self._squares:  # This phase does not train the model.
            return
        plan = self.trainer.plan
        inverse_sizes = sum(1 / (part.stop - part.start) for part in plan.chunks)
        local = torch.tensor([float(sum(self._squares.values())), inverse_sizes])
        small, inverse_size = (comm.all_reduce_sum(local) / self._chunks).tolist()
        self._squares = {}
        gradients = [p.grad for p in self.trainer.model.parameters() if p.grad is not None]
        large = nn.utils.get_total_norm(gradients).item() ** 2
        if math.isfinite(small + large):
            # A gradient's variance is proportional to 1 / size, so chunks of uneven size are
            # represented by the harmonic mean of their sizes.
            batch = plan.batch_size
            noise = (small - large) / (inverse_size - 1 / batch)
            for name, value in {"signal": large - noise / batch, "noise": noise}.items():
                self.averages[name] += (1 - self.decay) * (value - self.averages[name])
            scale = max(self.averages["noise"], 1e-8) / max(self.averages["signal"], 1e-8)
            self.trainer.log("gradient_noise_scale", scale, "latest")

    def after_train(self) -> None:
        for handle in self._handles:
            handle.remove()

    def state_dict(self) -> dict[str, float]:
        return dict(self.averages)

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.averages = dict(state)
