"""The `VIDEO` keys."""

from functools import partial

from toolkit.config import CfgNode

from .diffusion import SOLVER_REGISTRY


def add_config(cfg: CfgNode) -> None:
    """Add the `VIDEO` keys to `cfg`, in place."""
    cfg.VIDEO = CfgNode()
    define = cfg.VIDEO.define
    define(
        "BASE",
        "",
        "A model folder in the layout of diffusers, 2-D or inflated. Leave it empty to train a new "
        "model on pixels.",
        "path",
        may_change=True,
    )
    define("FRAMES", 24, "The number of consecutive frames in a training clip.", minimum=1)
    define("ONLY_TEMPORAL", True, "Train only the layers that inflation adds.")
    define(
        "FROZEN_DTYPE",
        "float32",
        "The stored type of frozen convolutions and linear layers. Half types need `SOLVER.AMP`.",
        choices=("float32", "bfloat16", "float16"),
    )
    define(
        "HINT_SPACING",
        0,
        "Give the model a new hint frame every this many frames. 0 uses only the first frame.",
        minimum=0,
    )
    define(
        "MASK_PROB",
        0.1,
        "The share of training clips whose hint is partly or wholly hidden.",
        minimum=0,
        maximum=1,
    )
    define(
        "CAPTION_DROPOUT",
        0.1,
        "The share of training clips whose caption is dropped, which guidance needs.",
        minimum=0,
        maximum=1,
    )
    define(
        "COMPARE_2D",
        False,
        "Also score and sample frame by frame, with the temporal layers skipped.",
        may_change=True,
    )
    cfg.VIDEO.SAMPLE = CfgNode()
    define = partial(cfg.VIDEO.SAMPLE.define, may_change=True)
    define("PERIOD", "1ep", "How often to write samples. 0 writes them only at the end.", "length")
    define("CLIPS", 4, "How many held-out clips' hints and captions to sample from.", minimum=0)
    define("PROMPTS", (), "Captions to sample from, in place of the held-out clips.", str)
    define(
        "HINTS",
        (),
        "The hint pictures for each of `PROMPTS` in turn. If empty, hints are generated.",
        "path",
    )
    cfg.VIDEO.SAMPLE.define_component(
        "SCHEDULER",
        "auto",
        "The diffusers scheduler that samples clips.",
        SOLVER_REGISTRY,
        may_change=True,
    )
    define("STEPS", 50, "The number of denoising steps.", minimum=1)
    define("GUIDANCE", 9.0, "The scale of guidance by the caption. 1 turns it off.", minimum=0)
    define(
        "HINT_GUIDANCE",
        "auto",
        "The scale of guidance for generating a hint. `auto` uses `GUIDANCE`.",
        float,
        auto=True,
        minimum=0,
    )
    define("NEGATIVE_PROMPT", "", "The caption that guidance steers away from.")
    define("FORMAT", "gif", "The file type of samples.", choices=("gif", "mp4"))
    define("FPS", 8.0, "The frames per second of samples.", minimum=0.1, maximum=100)
    define(
        "SCORED",
        0,
        "How many clips of each evaluation set to sample and score for consistency.",
        minimum=0,
    )
