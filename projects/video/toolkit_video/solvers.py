"""The schedulers of diffusers that can sample clips."""

from typing import Any

from toolkit.utils import Registry, did_you_mean, signature_of

from .base import diffusers

SOLVER_REGISTRY = Registry("video scheduler")
"""Functions that build a scheduler of diffusers from the `config` of the base's noise schedule."""


@SOLVER_REGISTRY.register()
def auto(config: dict[str, Any]) -> Any:
    """Chooses `dpm_solver` for a latent model, and `ddim` for a pixel model."""
    # Only DDIM clips its estimates to the range of pixels.
    return SOLVER_REGISTRY.get("ddim" if config["clip_sample"] else "dpm_solver")(config)


def _register(name: str, class_name: str) -> None:
    def solver(config: dict[str, Any], **options: Any) -> Any:
        kind = getattr(diffusers(), class_name)
        known = signature_of(kind).parameters
        for option in options.keys() - known:
            raise ValueError(
                f"{class_name} has no argument {option!r}. {did_you_mean(option, known)}"
            )
        try:
            return kind.from_config(config, **options)
        except (TypeError, NotImplementedError) as error:
            raise ValueError(f"{class_name} refuses its settings: {error}") from None

    solver.__doc__ = f"diffusers' `{class_name}`, with its arguments."
    SOLVER_REGISTRY.register(solver, name=name)


_register("ddim", "DDIMScheduler")
_register("dpm_solver", "DPMSolverMultistepScheduler")
_register("euler", "EulerDiscreteScheduler")
_register("euler_ancestral", "EulerAncestralDiscreteScheduler")
_register("heun", "HeunDiscreteScheduler")
_register("pndm", "PNDMScheduler")
_register("unipc", "UniPCMultistepScheduler")
