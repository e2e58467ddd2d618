"""The project's config keys."""

from toolkit.config import CfgNode

from .densities import DENSITY_REGISTRY
from .encoders import ENCODER_REGISTRY, IMAGE_CONDITION_REGISTRY
from .metrics import EXTRACTOR_REGISTRY
from .samplers import DIFFUSION_SAMPLER_REGISTRY


def add_config(cfg: CfgNode) -> None:
    if "DIFFUSION" in cfg:  # a project that builds on this one has added the keys already
        return
    for name, fill in {
        "DIFFUSION": _diffusion,
        "SAMPLING": _sampling,
        "DEMO": _demo,
        "FID": _fid,
        "LIKELIHOOD": _likelihood,
    }.items():
        cfg[name] = CfgNode()
        fill(cfg[name])


def _diffusion(node: CfgNode) -> None:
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
        "How the loss weighs the noise levels.",
        choices=("karras", "soft-min-snr", "snr"),
    )
    define(
        "CHANNEL_WEIGHTS",
        (),
        "A factor on the squared error of each channel. Empty: all 1.",
        float,
        minimum=0,
    )
    define("PAIR_NOISE", False, "Deal each batch's noise to the images that it lies nearest to.")
    node.define_component("DENSITY", "lognormal", "The noise levels of training.", DENSITY_REGISTRY)
    define("STRATIFIED", True, "Spread each batch evenly over the density.")
    define("LEARNED_VARIANCE", False, "Let the network also predict its own error.")
    define(
        "AUGMENT_PROB",
        0.0,
        "The chance of each augmentation that the network is told about. 0 turns them all off.",
        minimum=0,
        maximum=1,
    )
    define("CLASS_CONDITIONAL", False, "Condition on the label.")
    node.define_component(
        "IMAGE_CONDITION", "none", "An image to join to the input.", IMAGE_CONDITION_REGISTRY
    )
    node.define_component("ENCODER", "none", "Makes tokens for cross-attention.", ENCODER_REGISTRY)
    define(
        "CONDITION_DROPOUT",
        0.1,
        "The share of training samples without their conditions. Guidance needs some.",
        minimum=0,
        maximum=1,
    )


def _sampling(node: CfgNode) -> None:
    def define(name: str, default: float, doc: str, minimum: float) -> None:
        node.define(name, default, doc, minimum=minimum, may_change=True)

    node.define_component(
        "SAMPLER", "dpmpp_2m", "The solver.", DIFFUSION_SAMPLER_REGISTRY, may_change=True
    )
    define("STEPS", 50, "The number of noise levels.", 1)
    define("RHO", 7.0, "Higher puts more of the levels near the lowest.", 0.1)
    define("GUIDANCE", 1.0, "The scale of classifier-free guidance. 1: none.", 0)
    node.define(
        "GUIDANCE_INTERVAL",
        (),
        "Two noise levels, between which guidance acts. Empty: at all levels.",
        float,
        minimum=0,
        may_change=True,
    )
    define("EVAL_COUNT", 10_000, "How many samples an evaluation draws.", 2)
    define("EVAL_SEED", 0, "The seed of those samples, whatever `SEED` is.", 0)


def _demo(node: CfgNode) -> None:
    def define(name: str, default: int | str, doc: str) -> None:
        node.define(name, default, doc, "length", may_change=True)

    define("PERIOD", "10%", "How often to draw the demo grid. 0: never.")
    define("START", 0, "No grid before this point.")
    node.define("COUNT", 64, "The samples in the grid.", minimum=1, may_change=True)
    node.define("SEED", 0, "The seed of their noise.", minimum=0, may_change=True)


def _fid(node: CfgNode) -> None:
    node.define_component(
        "EXTRACTOR", "inception", "The features to compare.", EXTRACTOR_REGISTRY, may_change=True
    )
    node.define(
        "STATISTICS",
        "",
        "A `.npz` file with `mu` and `sigma` to compare with, in place of a dataset's images.",
        "path",
        may_change=True,
    )


def _likelihood(node: CfgNode) -> None:
    node.define(
        "COUNT",
        0,
        "How many images of each evaluation set to score in bits per dimension. 0: none.",
        minimum=0,
        may_change=True,
    )
    node.define(
        "TOLERANCE", 1e-4, "The solver's tolerance.", minimum=1e-7, maximum=0.1, may_change=True
    )
