"""The `VIDEO` keys."""

from toolkit.config import CfgNode

from .media import FORMATS
from .solvers import SOLVER_REGISTRY


def add_config(cfg: CfgNode) -> None:
    cfg.VIDEO = CfgNode()
    define = cfg.VIDEO.define
    define(
        "BASE",
        "",
        "A model folder in the layout of diffusers, 2-D or inflated. Empty: a new model of pixels.",
        "path",
        may_change=True,
    )
    define("FRAMES", 24, "Consecutive frames per training clip.", minimum=1)
    define("ONLY_TEMPORAL", True, "Train only the layers that inflation adds.")
    define(
        "FROZEN_DTYPE",
        "float32",
        "The stored type of frozen convolutions and linear layers. Half types need `SOLVER.AMP`.",
        choices=("float32", "bfloat16", "float16"),
    )
    define("HINT_SPACING", 0, "A new hint every so many frames. 0: only the first.", minimum=0)
    define("MASK_PROB", 0.1, "The share of clips with a partly hidden hint.", minimum=0, maximum=1)
    define("CAPTION_DROPOUT", 0.1, "The share of clips without caption.", minimum=0, maximum=1)
    define(
        "COMPARE_2D",
        False,
        "Also score and sample frame by frame, with the temporal layers skipped.",
        may_change=True,
    )
    cfg.VIDEO.SAMPLE = CfgNode()
    _add_sampling(cfg.VIDEO.SAMPLE)


def _add_sampling(node: CfgNode) -> None:
    def define(name: str, default: object, doc: str, kind: object = None, **limits: object) -> None:
        node.define(name, default, doc, kind, may_change=True, **limits)

    define("PERIOD", "1ep", "How often to write samples. 0: only at the end.", "length")
    define("CLIPS", 4, "How many held-out clips' hints and captions to sample from.", minimum=0)
    define("PROMPTS", (), "Captions to sample from instead.", str)
    define("HINTS", (), "Pictures for each of `PROMPTS` in turn. Empty: generate them.", "path")
    node.define_component("SCHEDULER", "auto", "The solver.", SOLVER_REGISTRY, may_change=True)
    define("STEPS", 50, "The solver's steps.", minimum=1)
    define("GUIDANCE", 9.0, "The scale of guidance by the caption. 1: none.", minimum=0)
    define(
        "HINT_GUIDANCE",
        "auto",
        "The scale for a generated hint. `auto`: that of the clip.",
        float,
        auto=True,
        minimum=0,
    )
    define("NEGATIVE_PROMPT", "", "The caption that guidance steers away from.")
    define("FORMAT", "gif", "The file type of samples.", choices=FORMATS)
    define("FPS", 8.0, "Their frames per second.", minimum=0.1, maximum=100)
    define("SCORED", 0, "Clips of each evaluation set to sample and score.", minimum=0)
