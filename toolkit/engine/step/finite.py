"""Detecting a NaN or infinite loss or gradient, without waiting for the GPU at every step."""

from dataclasses import dataclass

import torch

from toolkit.checkpoint.shards import local
from toolkit.utils import RunError, comm, events

_CURE = (
    "No checkpoint holds this state. Lower SOLVER.BASE_LR, or set SOLVER.WARMUP or "
    "SOLVER.CLIP_GRAD_NORM; to pass over rare bad batches, set SOLVER.SKIP_NONFINITE_STEPS."
)


class NotFinite(RunError):
    """A loss, a gradient or a weight was NaN or infinite, first at `step`."""

    step = 0


@dataclass
class FiniteGuard:
    """Checks the values that were given to `EventStorage.watch`. All ranks must make each call."""

    allowed_skips: int
    storage: events.EventStorage
    skipped = 0

    def check(self, may_skip: bool = False) -> str | None:
        """Raise RunError if a value that was watched since the last call is not finite.

        With `may_skip`, use up one of `allowed_skips` instead, and return a description of it.
        """
        self.storage.fetch()
        own = self.storage.not_finite[:1]
        self.storage.not_finite = []
        if not comm.any_rank(bool(own))[0]:
            return None
        found = comm.all_gather_items(own)
        first = min(found, key=lambda entry: (entry.step, "gradient" in entry.name))
        problem = f"At step {first.step}, {first.name} is {first.value}."
        if not (may_skip and self.allowed_skips):
            error = NotFinite(f"{problem} {_CURE}")
            error.step = first.step
            raise error
        if self.skipped >= self.allowed_skips:
            raise RunError(f"{problem} {self.skipped} steps were skipped already. {_CURE}")
        self.skipped += 1
        return problem

    def check_weights(self, module: torch.nn.Module) -> None:
        """Raise RunError if a trained weight or a running statistic is not finite.

        Checking the gradients is not enough, because an update can overflow with a finite gradient.
        """
        for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
            part = local(tensor).detach()
            changes = tensor.requires_grad or ".running_" in name
            if changes and part.numel() and part.is_floating_point():
                low, high = part.aminmax()
                self.storage.watch(f"the weight {name}", high / 2 - low / 2)
        self.check()
