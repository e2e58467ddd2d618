"""Building a denoiser from a blueprint, which describes it in plain values, without its task."""

from collections.abc import Mapping
from typing import Any

from toolkit.config import CfgNode, build_component
from toolkit.modeling import MODEL_REGISTRY

from .denoiser import Denoiser


def build_denoiser(cfg: CfgNode, blueprint: Mapping[str, Any]) -> Denoiser:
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
