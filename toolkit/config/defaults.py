"""The toolkit's own keys. `docs/config_reference.md` is generated from them."""

from . import rules
from .image_defaults import add_image_config
from .node import CfgNode
from .section import seal


def get_cfg() -> CfgNode:
    """A new config that holds the defaults."""
    cfg = CfgNode()
    for add in (_run, _model, _data, _solver, _evaluation, _output, _hardware, add_image_config):
        add(cfg)
    seal(cfg)
    return cfg


def _run(cfg: CfgNode) -> None:
    cfg.define(
        "PLUGINS",
        (),
        "`.py` files (relative to the YAML that names them), modules or installed plugins to "
        "import. The list accumulates through `_BASE_` and overrides.",
        str,
        may_change=True,
        situational=True,
    )
    cfg.define(
        "OUTPUT_DIR",
        "",
        "The run's folder. Empty: `output/<recipe name>`.",
        "path",
        may_change=True,
    )
    cfg.define("SEED", 0, "Seeds everything. -1 draws a seed and records it.", minimum=-1)
    cfg.define(
        "RULES",
        rules.CURRENT,
        "The version of the [rules](rules.md) by which a run computes. A stored run keeps its own.",
        choices=tuple(range(1, rules.CURRENT + 1)),
        may_change=True,
        situational=True,
    )
    cfg.define(
        "DETERMINISTIC", False, "Use only deterministic kernels, so that a GPU run resumes exactly."
    )
    cfg.define_component("TASK", "classification", "What is learned.", "task")
    cfg.define_component("HOOKS", (), "Hooks to add to the default ones.", "hook")


def _model(cfg: CfgNode) -> None:
    cfg.define_component("MODEL", "resnet", "The task's main module.", "model")
    define = cfg.MODEL.define
    define(
        "WEIGHTS",
        "",
        "A checkpoint, state dict or safetensors file to start from or to evaluate, by path or "
        "URL; or a folder that transformers or timm wrote.",
        "path",
        may_change=True,
    )
    define(
        "WEIGHTS_KIND",
        "auto",
        "Which of a checkpoint's weights to take. `auto` takes the average if there is one.",
        choices=("auto", "raw", "ema"),
        may_change=True,
        situational=True,
    )
    define(
        "WEIGHTS_INTO", "", "Load `WEIGHTS` into this submodule of the model, such as `backbone`."
    )
    define(
        "WEIGHTS_FROM",
        "",
        "Load only this part of `WEIGHTS`: a submodule's dotted name, or a key of the file such as "
        "`teacher`, or both.",
    )
    define("DEVICE", "auto", "`auto`, `cpu`, `cuda`, `cuda:N` or `mps`.", may_change=True)
    define("COMPILE", False, "Compile the trained modules with `torch.compile`.", may_change=True)
    define(
        "COMPILE_MODE",
        "default",
        "`reduce-overhead` and `max-autotune` use CUDA graphs.",
        choices=("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"),
        may_change=True,
    )
    define(
        "CHECKPOINT_ACTIVATIONS",
        (),
        "Class names or name patterns of modules whose activations are recomputed in the backward "
        "pass instead of stored.",
        str,
        may_change=True,
    )
    cfg.define_component("LOSS", "cross_entropy", "Called with `(outputs, targets)`.", "loss")


def _data(cfg: CfgNode) -> None:
    cfg.DATASETS = CfgNode()
    for name, doc in {
        "TRAIN": "Training data: components, folders of class folders or CSV files. Several are "
        "joined.",
        "VAL": "Data for validation. With it, `TEST` is scored once, with the best weights.",
        "TEST": "Data for the reported result. Without `VAL` it serves for validation too, and the "
        "result is the last weights'.",
    }.items():
        cfg.DATASETS.define_component(name, (), doc, "dataset")
    loader = cfg.DATALOADER = CfgNode()
    loader.define(
        "NUM_WORKERS",
        "auto",
        "Loader processes per rank. `auto` follows the rank's share of the cores. Resident data "
        "needs none.",
        int,
        auto=True,
        minimum=0,
        may_change=True,
    )
    loader.define(
        "START_METHOD",
        "auto",
        "How workers start. `auto` is the platform's default.",
        choices=("auto", "fork", "spawn", "forkserver"),
        may_change=True,
        situational=True,
    )
    loader.define_component("SAMPLER", "shuffle", "The order of an epoch's samples.", "sampler")


def _solver(cfg: CfgNode) -> None:
    solver = cfg.SOLVER = CfgNode()
    define = solver.define
    solver.define_component("OPTIMIZER", "sgd", "Ours, or any `torch.optim` class.", "optimizer")
    solver.define_component("SCHEDULER", "cosine", "The learning rate over the run.", "scheduler")
    define("BASE_LR", 0.1, "The learning rate before scheduling.", minimum=0, may_change=True)
    define("WEIGHT_DECAY", 0.0, "Refused if the optimizer takes none.", minimum=0, may_change=True)
    define(
        "DECAY_NORMS_AND_BIASES",
        True,
        "If false, norm layers, biases and other vectors get no weight decay.",
    )
    define(
        "LR_MULTIPLIERS",
        {},
        "Factors for the learning rate by parameter name pattern, as `{'backbone.*': 0.1}`. The "
        "first match counts.",
        "factors",
    )
    define(
        "GROUPS",
        (),
        "[Groups](optimizers.md#groups) of parameters, chosen by `MATCH` and `RANKS`, with their "
        "own `OPTIMIZER`, `LR`, `WEIGHT_DECAY`, `SCHEDULER` or `START`.",
        "any",
    )
    define(
        "LAYER_DECAY",
        1.0,
        "Each layer's rate over the next layer's. The last layer has the full rate.",
        minimum=0,
        maximum=1,
    )
    define(
        "FREEZE",
        (),
        "Name patterns of the model's parameters or modules to freeze. A frozen BatchNorm stays "
        "in eval mode.",
        str,
    )
    define(
        "IMS_PER_BATCH",
        128,
        "Samples per optimizer step, over all processes and accumulation steps. It need not "
        "divide evenly.",
        minimum=1,
    )
    define(
        "ACCUMULATION_STEPS",
        1,
        "Chunks that each process splits its part of a batch into, to save memory.",
        minimum=1,
        may_change=True,
    )
    for name, default, other, doc in (
        ("MAX_EPOCHS", 10, "MAX_ITER", "The run's length in epochs of ⌊N / IMS_PER_BATCH⌋ steps."),
        ("MAX_ITER", 0, "MAX_EPOCHS", "The run's length in steps."),
    ):
        doc = f"{doc} Setting it clears `{other}`."
        define(name, default, doc, minimum=0, clears=other, may_change=True)
    define("WARMUP", 0, "The length of the learning rate's warm-up.", "length")
    define("WARMUP_FACTOR", 0.001, "The share of the rate to start from.", minimum=0, maximum=1)
    define("WARMUP_POWER", 1.0, "The warm-up's exponent: 1 is linear.", minimum=0)
    define("CLIP_GRAD_NORM", 0.0, "The limit of each phase's gradient norm. 0: none.", minimum=0)
    define(
        "SKIP_NONFINITE_STEPS",
        0,
        "How many steps with a NaN or infinite loss or gradient to skip before the run stops.",
        minimum=0,
        may_change=True,
    )
    define(
        "CHECKPOINT_PERIOD",
        "1ep",
        "How often to save; wall time (`15min`) works too. 0: only at the end and on a signal.",
        "length or time",
        may_change=True,
    )
    solver.AMP = CfgNode()
    solver.AMP.define("ENABLED", False, "Compute in lower precision, over float32 weights.")
    solver.AMP.define(
        "DTYPE",
        "auto",
        "`auto` is bfloat16, or float16 on a GPU without it. float16 uses loss scaling.",
        choices=("auto", "bfloat16", "float16"),
    )
    ema = cfg.EMA = CfgNode()
    ema.define(
        "ENABLED", False, "Keep a moving average of the model; evaluate and predict with it."
    )
    ema.define("DECAY", 0.999, "The decay per update, once warmed up.", minimum=0, maximum=1)
    ema.define(
        "WARMUP",
        "ratio",
        "A limit on the decay at update u, from 1: `ratio` is (1 + u) / (10 + u); `power` is "
        "1 − (1 + (u − 1) / INV_GAMMA)^−POWER.",
        choices=("none", "ratio", "power"),
    )
    ema.define("POWER", 0.6667, "See `WARMUP`.", minimum=0)
    ema.define("INV_GAMMA", 1.0, "See `WARMUP`.", minimum=1e-9)


def _evaluation(cfg: CfgNode) -> None:
    test = cfg.TEST = CfgNode()
    define = test.define
    define(
        "EVAL_PERIOD",
        "1ep",
        "How often to validate. 0: only at the end.",
        "length",
        may_change=True,
    )
    define("EVAL_START", 0, "No periodic validation before this point.", "length", may_change=True)
    define("EVAL_FIRST", False, "Also validate before the first step.")
    define(
        "IMS_PER_BATCH",
        0,
        "Samples per evaluation batch in each process. 0: as many as in a training chunk.",
        minimum=0,
        may_change=True,
    )
    define(
        "MAX_BATCHES",
        0,
        "Score only the first `MAX_BATCHES` × `IMS_PER_BATCH` samples of each dataset. 0: all.",
        minimum=0,
    )
    test.define_component("EVALUATORS", (), "Evaluators to use instead of the task's.", "evaluator")
    define(
        "BEST_METRIC",
        "",
        "The metric that defines the best weights, as `accuracy` or `<dataset>/accuracy`. Empty: "
        "the evaluator's choice, on the first dataset.",
    )
    define(
        "BEST_MODE",
        "auto",
        "Whether higher or lower is better. `auto` asks the evaluator.",
        choices=("auto", "max", "min"),
    )
    define(
        "PATIENCE",
        0,
        "Stop early after this many validations without a new best. 0: never.",
        minimum=0,
        may_change=True,
    )


def _output(cfg: CfgNode) -> None:
    cfg.define("LOG_PERIOD", 20, "How often to write a row of metrics.", "length", may_change=True)
    saving = cfg.CHECKPOINT = CfgNode()
    saving.define(
        "KEEP_LAST",
        3,
        "How many periodic checkpoints to keep, besides the best and the final one. 0: all.",
        minimum=0,
        may_change=True,
        situational=True,  # It is read before reads are noted.
    )
    saving.define(
        "BACKGROUND",
        True,
        "Write periodic checkpoints while training.",
        may_change=True,
        situational=True,
    )
    saving.define(
        "SKIP_FROZEN",
        False,
        "Leave frozen parameters out of periodic checkpoints. Resume then rebuilds them, and "
        "verifies that they are the same.",
        may_change=True,
    )
    board = cfg.TENSORBOARD = CfgNode()
    board.define("ENABLED", True, "Write TensorBoard events.", may_change=True)
    board.define(
        "IMAGES",
        False,
        "Log the first inputs of each epoch, and once those of validation.",
        may_change=True,
    )
    board.define("HISTOGRAMS", False, "Log each parameter after each epoch.", may_change=True)
    wandb = cfg.WANDB = CfgNode()
    wandb.define("ENABLED", False, "Also log to Weights & Biases.", may_change=True)
    wandb.define("PROJECT", "", "Empty: wandb's own setting.", may_change=True)
    wandb.define("GROUP", "", "A name that groups runs.", may_change=True)


def _hardware(cfg: CfgNode) -> None:
    cfg.define(
        "NUM_THREADS",
        "auto",
        "Compute threads per process. `auto` is `$OMP_NUM_THREADS`, else the rank's share of the "
        "cores; on resume, the earlier count.",
        int,
        auto=True,
        minimum=1,
        may_change=True,
    )
    cuda = cfg.CUDA = CfgNode()
    cuda.define("TF32", True, "Let float32 matmuls and convolutions use TF32.", may_change=True)
    cuda.define(
        "BENCHMARK",
        True,
        "Let cuDNN time its kernels. Off under `--eval-only` and `DETERMINISTIC`.",
        may_change=True,
    )
    distributed = cfg.DISTRIBUTED = CfgNode()
    distributed.define(
        "TIMEOUT",
        1800.0,
        "Seconds that a rank waits for the others before the job ends. A job in which nothing "
        "works for three times as long ends too, even a single process.",
        minimum=1,
        may_change=True,
    )
    distributed.define("SYNC_BN", False, "Share BatchNorm statistics between GPUs.")
    distributed.define(
        "FSDP",
        False,
        "Shard parameters, gradients and optimizer state over ranks.",
        may_change=True,
    )
    distributed.define(
        "FSDP_UNITS",
        (),
        "Class names or name patterns of the modules to gather one at a time. Empty: the members "
        "of each outermost `ModuleList` or `Sequential`.",
        str,
        may_change=True,
        situational=True,
    )
