"""Detecting a NaN or infinite loss or gradient, without waiting for the GPU at every step."""

import torch

from toolkit.checkpoint.shards import local
from toolkit.utils import comm
from toolkit.utils.errors import RunError
from toolkit.utils.events import EventStorage

_CURE = (
    "No checkpoint holds this state. Lower SOLVER.BASE_LR, or set SOLVER.WARMUP or "
    "SOLVER.CLIP_GRAD_NORM; to pass over rare bad batches, set SOLVER.SKIP_NONFINITE_STEPS."
)


class NotFinite(RunError):
    """A loss, a gradient or a weight was NaN or infinite, first at `step`."""

    step = 0


class FiniteGuard:
    """Checks the values that were given to `EventStorage.watch`. All ranks must make each call."""

    def __init__(self, allowed_skips: int, storage: EventStorage) -> None:
        self.allowed_skips, self.storage = allowed_skips, storage
        self.skipped = 0

    def _first_problem(self) -> str | None:
        """Describe the earliest value that was not finite on any rank since the last call."""
        self.storage.fetch()
        own, self.storage.not_finite = self.storage.not_finite[:1], []
        if not comm.any_rank(bool(own))[0]:
            return None
        found = [entry for entries in comm.all_gather(own) for entry in entries]
        first = min(found, key=lambda entry: (entry.step, "gradient" in entry.name))
        self._step = first.step
        return f"At step {first.step}, {first.name} is {first.value}."

    def check(self) -> None:
        """Raise RunError if any watched value was not finite."""
        if problem := self._first_problem():
            error = NotFinite(f"{problem} {_CURE}")
            error.step = self._step
            raise error

    def skip(self) -> str | None:
        """Like `check`, but return the problem's description as long as steps may be skipped.

        Each problem uses up one of `allowed_skips`. The result is None if all values were finite.
        """
        problem = self._first_problem()
        if problem and self.skipped >= self.allowed_skips:
            raise RunError(f"{problem} {self.skipped} steps were skipped already. {_CURE}")
        self.skipped += problem is not None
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
