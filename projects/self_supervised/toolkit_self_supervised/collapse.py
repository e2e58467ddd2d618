"""Detecting a collapse, in which a network gives nearly the same output for every image."""

from typing import Any

import torch
import torch.nn.functional as F

from toolkit.engine import HookBase
from toolkit.utils import Metrics, comm, log_caveat

_LEAST_SPREAD = 0.02
_LEAST_DIMENSIONS = 1.5
_IMAGES_TO_COUNT_DIMENSIONS = 16

# No collapse is reported in this first fraction of a run, because an untrained network can have a
# low spread too.
_SETTLING = 0.1


def measure(vectors: torch.Tensor) -> Metrics:
    """Measure how much the rows of `vectors` (N, D) differ, after scaling them to unit length.

    Returns:
        `spread` is the root mean square distance of the rows from their mean, from 0 to 1.
        `dimensions` is the effective number of directions in which the rows vary: (Σλ)² / Σλ² over
        the eigenvalues λ of their covariance.
    """
    units = F.normalize(vectors.double())
    centred = units - units.mean(0)
    products = centred @ centred.T if len(units) < units.shape[1] else centred.T @ centred
    variance = products.trace().item()
    squares = products.square().sum().item()
    return {"spread": (variance / len(units)) ** 0.5, "dimensions": variance**2 / (squares or 1)}


class CollapseWatch(HookBase):
    """Logs `spread` and `dimensions` for the first view of the whole batch, every `LOG_PERIOD`."""

    # This is not saved, so a resumed run warns again and its results carry the warning too.
    transient_state = ("warned",)

    def before_train(self) -> None:
        self.warned: list[str] = []

    def after_step(self) -> None:
        trainer: Any = self.trainer
        chunks = trainer.task.outputs.values()
        trainer.task.outputs = {}
        if not (chunks and trainer.stepped_phases and self.every(trainer.cfg.LOG_PERIOD)):
            return
        for name in "features", "embeddings":
            own = torch.cat([chunk[name][0] for chunk in chunks]).cpu()
            whole = torch.cat(comm.all_gather(own))
            measured = measure(whole)
            for key, value in measured.items():
                trainer.log(f"{name}/{key}", value, "latest")
            spread, dimensions = measured.values()
            if trainer.iter + 1 < _SETTLING * trainer.max_iter or name in self.warned:
                continue
            if len(whole) > 1 and spread < _LEAST_SPREAD:
                sign = f"all images give nearly the same (spread {spread:.2g})"
            elif len(whole) >= _IMAGES_TO_COUNT_DIMENSIONS and dimensions < _LEAST_DIMENSIONS:
                sign = f"they vary in only {dimensions:.1f} dimensions"
            else:
                continue
            self.warned.append(name)
            log_caveat(
                f"The {name} have collapsed at step {trainer.iter}: {sign}. Unless {name}/spread "
                f"and {name}/dimensions recover, lower SOLVER.BASE_LR or the weight decay, or give "
                "the teacher more momentum."
            )
