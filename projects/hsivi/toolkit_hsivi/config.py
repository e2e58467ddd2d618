"""The project's config keys. `SOLVER` describes phi's optimizer; f's is here."""

import toolkit_diffusion
from toolkit.config import CfgNode
from toolkit.solver import OPTIMIZER_REGISTRY, SCHEDULER_REGISTRY

from .teachers import TEACHER_REGISTRY


def add_config(cfg: CfgNode) -> None:
    toolkit_diffusion.add_config(cfg)
    node = cfg.HSIVI = CfgNode()
    define = node.define
    node.define_component("TEACHER", "eight_gaussians", "The model to match.", TEACHER_REGISTRY)
    define(
        "WARM_START",
        "",
        "An HSIVI checkpoint from which phi and f start, in place of the teacher.",
        "path",
        may_change=True,
    )
    define("NUM_STEPS", 5, "The sampler's layers, one network call each.", minimum=1)
    define("SKIP_TYPE", "quad", "The spacing of their times.", choices=("quad", "uniform"))
    define("ETA", 0.2, "DDIM's eta, from which the layers' noise starts.", minimum=0, maximum=1)
    define("GAMMA_PER_LAYER", False, "Learn the noise scale for each layer apart.")
    define("GAMMA_PER_ELEMENT", False, "Learn the noise scale for each pixel and channel apart.")
    define("LAYER_WEIGHT_POWER", 2.0, "A layer weighs its noise level to this power.", minimum=0)
    define("ANTITHETIC", False, "Pair each sample with one of opposite noise: steadier, faster.")
    define("F_LEARNING_TIMES", 20, "Steps of f for each step of phi.", minimum=1)
    define("F_LR", 8e-5, "The learning rate of f.", minimum=0, may_change=True)
    define("F_WEIGHT_DECAY", 0.0, "The weight decay of f.", minimum=0, may_change=True)
    node.define_component("F_OPTIMIZER", "amsgrad", "The optimizer of f.", OPTIMIZER_REGISTRY)
    node.define_component("F_SCHEDULER", "hsivi_stepped", "The schedule of f.", SCHEDULER_REGISTRY)
    define(
        "DDIM_STEPS",
        (),
        "The final evaluation also scores the teacher under DDIM, with each of these step counts.",
        int,
        minimum=1,
        may_change=True,
    )
