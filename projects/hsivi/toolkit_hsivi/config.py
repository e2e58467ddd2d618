"""The `HSIVI` keys. The `SOLVER` keys train the sampler phi, and `HSIVI.F_*` the network f."""

import toolkit_diffusion
from toolkit.config import CfgNode
from toolkit.solver import OPTIMIZER_REGISTRY, SCHEDULER_REGISTRY

from .teachers import TEACHER_REGISTRY


def add_config(cfg: CfgNode) -> None:
    """Add the `HSIVI` keys, and those of the diffusion project, to `cfg` in place."""
    toolkit_diffusion.add_config(cfg)
    node = cfg.HSIVI = CfgNode()
    define = node.define
    node.define_component(
        "TEACHER",
        "eight_gaussians",
        "The diffusion model that the sampler learns from.",
        TEACHER_REGISTRY,
    )
    define(
        "WARM_START",
        "",
        "An HSIVI checkpoint from which phi and f start, in place of the teacher.",
        "path",
        may_change=True,
    )
    define("NUM_STEPS", 5, "The sampler's number of layers, and so of network calls.", minimum=1)
    define(
        "SKIP_TYPE",
        "quad",
        "How the layers' times are spaced: quadratically or uniformly.",
        choices=("quad", "uniform"),
    )
    define(
        "ETA",
        0.2,
        "DDIM's eta, which sets the layers' initial noise. Training needs it above 0.",
        minimum=0,
        maximum=1,
    )
    define("GAMMA_PER_LAYER", False, "Learn a separate noise scale for each layer.")
    define("GAMMA_PER_ELEMENT", False, "Learn a separate noise scale for each pixel and channel.")
    define(
        "LAYER_WEIGHT_POWER",
        2.0,
        "Each layer's loss is weighted by its noise level to this power. 0 weights all equally.",
        minimum=0,
    )
    define(
        "ANTITHETIC",
        False,
        "Pair each sample with one of opposite noise, which makes gradients steadier and steps "
        "faster.",
    )
    define(
        "F_LEARNING_TIMES",
        20,
        "How many steps the auxiliary network f takes for each step of the sampler phi.",
        minimum=1,
    )
    define("F_LR", 8e-5, "The learning rate of f.", minimum=0, may_change=True)
    define("F_WEIGHT_DECAY", 0.0, "The weight decay of f.", minimum=0, may_change=True)
    node.define_component("F_OPTIMIZER", "amsgrad", "The optimizer of f.", OPTIMIZER_REGISTRY)
    node.define_component(
        "F_SCHEDULER", "hsivi_stepped", "The learning-rate schedule of f.", SCHEDULER_REGISTRY
    )
    define(
        "DDIM_STEPS",
        (),
        "The final evaluation also scores the teacher under DDIM, with each of these step counts.",
        int,
        minimum=1,
        may_change=True,
    )
