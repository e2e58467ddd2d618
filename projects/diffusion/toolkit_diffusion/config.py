"""The project's config keys."""

from functools import partial

from toolkit.config import CfgNode

from .condition import IMAGE_CONDITION_REGISTRY
from .densities import DENSITY_REGISTRY
from .encoders import ENCODER_REGISTRY
from .extractors import EXTRACTOR_REGISTRY
from .samplers import DIFFUSION_SAMPLER_REGISTRY


def add_config(cfg: CfgNode) -> None:
    """Add the `DIFFUSION`, `SAMPLING`, `DEMO`, `FID` and `LIKELIHOOD` keys to `cfg`, in place."""
    if "DIFFUSION" in cfg:  # a project that builds on this one has added the keys already
        return
    for section in "DIFFUSION", "SAMPLING", "DEMO", "FID", "LIKELIHOOD":
        cfg[section] = CfgNode()

    node = cfg.DIFFUSION
    define = node.define
    define(
        "SIGMA_DATA",
        "auto",
        "The standard deviation of the pixels, scaled to [-1, 1]. `auto` measures it.",
        float,
        auto=True,
        minimum=1e-6,
    )
    define("SIGMA_MIN", 0.01, "The lowest noise level of sampling.", minimum=1e-6)
    define("SIGMA_MAX", 80.0, "The noise level that sampling starts from.", minimum=1e-6)
    define(
        "WEIGHTING",
        "karras",
        "How the loss weights the noise levels. `snr` is the plain noise-prediction loss.",
        choices=("karras", "soft-min-snr", "snr"),
    )
    define(
        "CHANNEL_WEIGHTS",
        (),
        "A factor on the squared error of each channel. If empty, all factors are 1.",
        float,
        minimum=0,
    )
    define(
        "PAIR_NOISE",
        False,
        "Reassign each batch's noise to its images so that their total L2 distance is smallest.",
    )
    node.define_component(
        "DENSITY", "lognormal", "The distribution of noise levels in training.", DENSITY_REGISTRY
    )
    define("STRATIFIED", True, "Make each batch's noise levels cover `DENSITY` evenly.")
    define("LEARNED_VARIANCE", False, "Make the network also predict its error's variance.")
    define(
        "AUGMENT_PROB",
        0.0,
        "The probability of each non-leaking augmentation, which the network is told about. Any "
        "value above 0 also flips half of the images. 0 turns all of them off.",
        minimum=0,
        maximum=1,
    )
    define("CLASS_CONDITIONAL", False, "Condition the network on each image's class.")
    node.define_component(
        "IMAGE_CONDITION",
        "none",
        "An image that is concatenated to the network's input.",
        IMAGE_CONDITION_REGISTRY,
    )
    node.define_component(
        "ENCODER",
        "none",
        "The frozen encoder that makes tokens for cross-attention.",
        ENCODER_REGISTRY,
    )
    define(
        "CONDITION_DROPOUT",
        0.1,
        "The share of training samples whose conditions are dropped. Guidance needs it above 0.",
        minimum=0,
        maximum=1,
    )

    define = partial(cfg.SAMPLING.define, may_change=True)
    cfg.SAMPLING.define_component(
        "SAMPLER",
        "dpmpp_2m",
        "The solver that turns noise into images.",
        DIFFUSION_SAMPLER_REGISTRY,
        may_change=True,
    )
    define("STEPS", 50, "The number of noise levels that sampling steps through.", minimum=1)
    define("RHO", 7.0, "A higher value puts more of the steps at low noise levels.", minimum=0.1)
    define("GUIDANCE", 1.0, "The scale of classifier-free guidance. 1 turns it off.", minimum=0)
    define(
        "GUIDANCE_INTERVAL",
        (),
        "The two noise levels between which guidance is applied. If empty, it is always applied.",
        float,
        minimum=0,
    )
    define("EVAL_COUNT", 10_000, "How many samples an evaluation draws.", minimum=2)
    define("EVAL_SEED", 0, "The seed of an evaluation's samples, whatever `SEED` is.", minimum=0)

    define = partial(cfg.DEMO.define, may_change=True, situational=True)
    define("PERIOD", "10%", "How often to draw the demo grid. 0 turns it off.", "length")
    define("START", 0, "No demo grid is drawn before this point of the run.", "length")
    define("COUNT", 64, "The number of samples in the grid.", minimum=1)
    define("SEED", 0, "The seed of the grid's noise.", minimum=0)

    cfg.FID.define_component(
        "EXTRACTOR",
        "inception",
        "The network whose features FID and KID compare.",
        EXTRACTOR_REGISTRY,
        may_change=True,
    )
    cfg.FID.define(
        "STATISTICS",
        "",
        "A `.npz` file with `mu` and `sigma` to compare with, in place of a dataset's images.",
        "path",
        may_change=True,
    )

    define = partial(cfg.LIKELIHOOD.define, may_change=True)
    define(
        "COUNT",
        0,
        "How many images of each evaluation set to score in bits per dimension. 0 scores none.",
        minimum=0,
    )
    define(
        "TOLERANCE", 1e-4, "The ODE's relative and absolute tolerance.", minimum=1e-7, maximum=0.1
    )
