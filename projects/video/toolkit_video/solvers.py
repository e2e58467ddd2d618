"""The schedulers of diffusers that can sample clips."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from toolkit.utils import Registry, UserError, did_you_mean, require

SOLVER_REGISTRY = Registry("video scheduler")
"""Functions that return a `Solver`, or None to leave the choice to the task."""

_KEY = "VIDEO.SAMPLE.SCHEDULER"


class Solver(NamedTuple):
    """The name of a scheduler class of diffusers, and arguments for it."""

    class_name: str
    options: Mapping[str, Any] = {}

    def build(self, config: Mapping[str, Any], training: Any) -> Any:
        """Build the scheduler from a base's `config`.

        A UserError is raised unless its noise schedule equals that of the scheduler `training`.
        """
        kind = getattr(require("diffusers", extra="video"), self.class_name)
        known = list(inspect.signature(kind).parameters)
        for name in self.options:
            if name not in known:
                raise UserError(
                    f"{_KEY}.ARGS: {self.class_name} has no argument {name!r}. "
                    f"{did_you_mean(name, known)}"
                )
        try:
            scheduler = kind.from_config(dict(config), **self.options)
        except (ValueError, TypeError, NotImplementedError) as error:
            raise UserError(f"{_KEY}: {self.class_name} refuses its settings: {error}") from None
        ours, trained = scheduler.alphas_cumprod, training.alphas_cumprod
        if (
            scheduler.config.prediction_type != training.config.prediction_type
            or ours.shape != trained.shape
            or not torch.allclose(ours, trained, atol=1e-6)
        ):
            raise UserError(
                f"{_KEY}: {self.class_name} would not follow the noise schedule that the model "
                "is trained on. Remove the ARGS that change it, or choose ddim."
            )
        return scheduler


DDIM = Solver("DDIMScheduler")
DPM_SOLVER = Solver("DPMSolverMultistepScheduler")


@SOLVER_REGISTRY.register()
def auto() -> None:
    """Chooses `dpm_solver` for a latent model, and `ddim` for a pixel model."""


def _offer(class_name: str) -> Callable[..., Solver]:
    def solver(**options: Any) -> Solver:
        return Solver(class_name, options)

    solver.__doc__ = f"diffusers' `{class_name}`, with its arguments."
    return solver


for _name, _class_name in {
    "ddim": DDIM.class_name,
    "dpm_solver": DPM_SOLVER.class_name,
    "euler": "EulerDiscreteScheduler",
    "euler_ancestral": "EulerAncestralDiscreteScheduler",
    "heun": "HeunDiscreteScheduler",
    "pndm": "PNDMScheduler",
    "unipc": "UniPCMultistepScheduler",
}.items():
    SOLVER_REGISTRY.register(_offer(_class_name), name=_name)
