"""The toolkit's own keys. `docs/config_reference.md` is generated from them."""

from .image_defaults import add_image_config
from .node import CfgNode
from .section import sections


def get_cfg() -> CfgNode:
    """Return a new config that holds every core key at its default.

    Returns:
        A config that is not frozen. It has no plugin's keys until a file or an override names the
            plugin in `PLUGINS`.
    """
    cfg = CfgNode()
    for add in (_run, _model, _data, _solver, _evaluation, _output, _hardware, add_image_config):
        add(cfg)
    # From now on, assigning to a new name that is close to an existing key is refused as a typo.
    for section in sections(cfg):
        section.__dict__["is_sealed"] = not section.is_new_allowed()
    return cfg


def _run(cfg: CfgNode) -> None:
    cfg.define(
        "PLUGINS",
        (),
        "The plugins to import: `.py` files (relative to the YAML file that names them), modules "
        "or names of installed plugins. `_BASE_` files and overrides add to this list instead of "
        "replacing it.",
        str,
        may_change=True,
        situational=True,
    )
    cfg.define(
        "OUTPUT_DIR",
        "",
        "The folder that the run writes to. If empty, it is `output/<recipe name>`.",
        "path",
        may_change=True,
    )
    cfg.define(
        "SEED",
        0,
        "The seed of all random generators. With -1, a seed is drawn at random and recorded in "
        "the run.",
        minimum=-1,
    )
    cfg.define(
        "DETERMINISTIC",
        True,
        "Use deterministic kernels wherever torch has them, and name any that the model needs and "
        "torch lacks. With false, a GPU may be faster, but a resume is exact only up to rounding.",
        may_change=True,
    )
    cfg.define_component(
        "TASK",
        "classification",
        "The task, which defines the data, the loss and the evaluation.",
        "task",
    )
    cfg.define_component("HOOKS", (), "Hooks to run in addition to the default ones.", "hook")


def _model(cfg: CfgNode) -> None:
    cfg.define_component("MODEL", "resnet", "The task's main module.", "model")
    define = cfg.MODEL.define
    define(
        "WEIGHTS",
        "",
        "The weights to start from or to evaluate: the path or URL of a checkpoint, state dict or "
        "safetensors file, or a folder that transformers or timm wrote.",
        "path",
        may_change=True,
    )
    define(
        "WEIGHTS_KIND",
        "auto",
        "Which weights to take from a checkpoint: the trained ones (`raw`) or their moving "
        "average (`ema`). `auto` takes the average if the checkpoint has one.",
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
        "Load only this part of `WEIGHTS`. Give the dotted name of a submodule, a key of the file "
        "such as `teacher`, or both.",
    )
    define(
        "INIT_SAMPLES",
        5000,
        "How many training samples are shown to modules that are [initialised from data]"
        "(extending.md#initialisation-from-data).",
        minimum=1,
    )
    define(
        "DEVICE",
        "auto",
        "The device to compute on: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.",
        may_change=True,
    )
    define("COMPILE", False, "Compile the trained modules with `torch.compile`.", may_change=True)
    define(
        "COMPILE_MODE",
        "default",
        "The mode of `torch.compile`. `reduce-overhead` and `max-autotune` use CUDA graphs.",
        choices=("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"),
        may_change=True,
    )
    define(
        "CAPTURE",
        "auto",
        "On a GPU, replay the step as [one CUDA graph](speed.md#cuda-graphs), or say why it must "
        "stay eager. `auto` is off, since this has not yet run on a real GPU.",
        bool,
        auto=True,
        may_change=True,
    )
    define(
        "CPU_KERNELS",
        "auto",
        "Use [faster kernels](speed.md#cpu-kernels) for convolutions and matrix products on a CPU. "
        "`auto` uses those that the machine supports and that agree with torch's, unless `COMPILE` "
        "is on; a resumed run keeps its earlier choice.",
        bool,
        auto=True,
        may_change=True,
        situational=True,
    )
    define(
        "CHECKPOINT_ACTIVATIONS",
        (),
        "Class names or name patterns of modules whose activations are recomputed in the backward "
        "pass instead of being stored. This saves memory and costs time.",
        str,
        may_change=True,
    )
    cfg.define_component(
        "LOSS",
        "cross_entropy",
        "The loss function, which is called with `(outputs, targets)`.",
        "loss",
    )


def _data(cfg: CfgNode) -> None:
    cfg.DATASETS = CfgNode()
    for name, doc in {
        "TRAIN": "The training data: registered datasets, folders with one subfolder per class, or "
        "CSV files. Several datasets are joined into one.",
        "VAL": "The validation data, which chooses the best weights. If it is set, `TEST` is "
        "scored only once, with those weights.",
        "TEST": "The data for the reported result. It chooses nothing: without validation data, "
        "its scores are only logged, and the result is that of the last weights.",
    }.items():
        cfg.DATASETS.define_component(name, (), doc, "dataset")
    loader = cfg.DATALOADER = CfgNode()
    loader.define(
        "NUM_WORKERS",
        "auto",
        "The number of loader processes for each rank. `auto` follows the rank's share of the CPU "
        "cores. Data that is resident in memory needs no workers.",
        int,
        auto=True,
        minimum=0,
        may_change=True,
    )
    loader.define(
        "START_METHOD",
        "auto",
        "How loader processes are started. `auto` is the platform's default.",
        choices=("auto", "fork", "spawn", "forkserver"),
        may_change=True,
        situational=True,
    )
    loader.define_component(
        "SAMPLER",
        "shuffle",
        "The sampler, which sets the order of the samples in each epoch.",
        "sampler",
    )


def _solver(cfg: CfgNode) -> None:
    solver = cfg.SOLVER = CfgNode()
    define = solver.define
    solver.define_component(
        "OPTIMIZER",
        "sgd",
        "The optimizer: a registered one, or the name of any `torch.optim` class.",
        "optimizer",
    )
    solver.define_component(
        "SCHEDULER",
        "cosine",
        "The schedule by which the learning rate changes over the run.",
        "scheduler",
    )
    define(
        "BASE_LR",
        0.1,
        "The learning rate before warm-up and the schedule are applied.",
        minimum=0,
        may_change=True,
    )
    define(
        "WEIGHT_DECAY",
        0.0,
        "The weight decay. A value above 0 is an error if the optimizer takes no weight decay.",
        minimum=0,
        may_change=True,
    )
    define(
        "DECAY_NORMS_AND_BIASES",
        True,
        "If false, norm layers, biases and other vectors get no weight decay.",
    )
    define(
        "LR_MULTIPLIERS",
        {},
        "Factors for the learning rate, by pattern of parameter names, such as `{'backbone.*': "
        "0.1}`. The first pattern that matches a parameter applies.",
        "factors",
    )
    define(
        "GROUPS",
        (),
        "[Groups](configs.md#groups) of parameters, chosen by `MATCH` and `RANKS`, with their "
        "own `OPTIMIZER`, `LR`, `WEIGHT_DECAY`, `SCHEDULER`, `START` or `STOP`.",
        "any",
    )
    define(
        "LAYER_DECAY",
        1.0,
        "Layer-wise decay of the learning rate: each layer's rate is this factor times the next "
        "layer's. The last layer has the full rate.",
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
        "The number of samples in one optimizer step, summed over all processes and accumulation "
        "steps. It need not be divisible by either count.",
        minimum=1,
    )
    define(
        "ACCUMULATION_STEPS",
        1,
        "The number of chunks into which each process splits its part of a batch. More chunks "
        "need less memory.",
        minimum=1,
        may_change=True,
    )
    define(
        "CHECK_SPLIT",
        True,
        "Refuse a run whose first step changes when its batch is split over processes or chunks.",
        may_change=True,
    )
    define(
        "FLOAT32_WEIGHTS",
        True,
        "Train 16-bit weights in float32, since small updates would round to nothing.",
    )
    define(
        "MAX_EPOCHS",
        10,
        "The run's length in epochs. An epoch of N samples has ⌊N / IMS_PER_BATCH⌋ steps. Setting "
        "it clears `MAX_ITER`.",
        minimum=0,
        clears="MAX_ITER",
        may_change=True,
    )
    define(
        "MAX_ITER",
        0,
        "The run's length in optimizer steps. Setting it clears `MAX_EPOCHS`.",
        minimum=0,
        clears="MAX_EPOCHS",
        may_change=True,
    )
    define("WARMUP", 0, "The length of the learning rate's warm-up.", "length")
    define(
        "WARMUP_FACTOR",
        0.001,
        "The fraction of the learning rate at which warm-up starts.",
        minimum=0,
        maximum=1,
    )
    define("WARMUP_POWER", 1.0, "The exponent of the warm-up curve. 1 is linear.", minimum=0)
    define(
        "CLIP_GRAD_NORM",
        0.0,
        "Clip the gradient norm of each phase to this value. 0 turns clipping off.",
        minimum=0,
    )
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
        "How often to save a checkpoint: a length, or a wall time such as `15min`. With 0, the "
        "run saves only at its end and on a stop signal.",
        "length or time",
        may_change=True,
    )
    solver.AMP = CfgNode()
    solver.AMP.define(
        "ENABLED",
        False,
        "Use mixed precision: compute in a 16-bit type, and keep the weights in float32. `auto` "
        "does so on a GPU and on a CPU with bfloat16 instructions; the run's saved config records "
        "the choice as true or false.",
        bool,
        auto=True,
    )
    solver.AMP.define(
        "DTYPE",
        "auto",
        "The 16-bit type. `auto` is bfloat16, or float16 on a GPU that lacks bfloat16. With "
        "float16, the loss is scaled.",
        choices=("auto", "bfloat16", "float16"),
    )
    ema = cfg.EMA = CfgNode()
    ema.define(
        "ENABLED",
        False,
        "Keep an exponential moving average of the weights, and use the average to evaluate and "
        "predict.",
    )
    ema.define(
        "DECAY",
        0.999,
        "The decay of the average at each update, once its warm-up is over.",
        minimum=0,
        maximum=1,
    )
    ema.define(
        "WARMUP",
        "ratio",
        "An upper limit on the decay at update u, counted from 1. `ratio` is (1 + u) / (10 + u), "
        "and `power` is 1 − (1 + (u − 1) / INV_GAMMA)^−POWER.",
        choices=("none", "ratio", "power"),
    )
    ema.define("POWER", 0.6667, "The exponent in the `power` formula of `EMA.WARMUP`.", minimum=0)
    ema.define(
        "INV_GAMMA", 1.0, "The divisor in the `power` formula of `EMA.WARMUP`.", minimum=1e-9
    )


def _evaluation(cfg: CfgNode) -> None:
    test = cfg.TEST = CfgNode()
    define = test.define
    define(
        "EVAL_PERIOD",
        "1ep",
        "How often to validate. With 0, the run validates only at its end.",
        "length",
        may_change=True,
    )
    define(
        "EVAL_START",
        0,
        "Skip periodic validation before this point of the run.",
        "length",
        may_change=True,
    )
    define("EVAL_FIRST", False, "Also validate before the first step.")
    define(
        "IMS_PER_BATCH",
        0,
        "The number of samples in an evaluation batch, in each process. 0 means the size of a "
        "training chunk, or `SOLVER.IMS_PER_BATCH` if `MAX_BATCHES` is set.",
        minimum=0,
        may_change=True,
    )
    define(
        "MAX_BATCHES",
        0,
        "Score only the first `MAX_BATCHES` × `IMS_PER_BATCH` samples of each dataset. 0 scores "
        "all samples.",
        minimum=0,
    )
    test.define_component("EVALUATORS", (), "Evaluators to use instead of the task's.", "evaluator")
    define(
        "BEST_METRIC",
        "",
        "The metric by which the best weights are chosen, such as `accuracy` or "
        "`<dataset>/accuracy`. If empty, it is the evaluator's main metric on the first dataset.",
    )
    define(
        "BEST_MODE",
        "auto",
        "Whether a higher (`max`) or a lower (`min`) value of `BEST_METRIC` is better. With "
        "`auto`, the evaluator decides.",
        choices=("auto", "max", "min"),
    )
    define(
        "PATIENCE",
        0,
        "Stop early after this many validations without a new best value. 0 turns early stopping "
        "off.",
        minimum=0,
        may_change=True,
    )


def _output(cfg: CfgNode) -> None:
    cfg.define("LOG_PERIOD", 20, "How often to write a row of metrics.", "length", may_change=True)
    saving = cfg.CHECKPOINT = CfgNode()
    saving.define(
        "KEEP_LAST",
        3,
        "How many periodic checkpoints to keep, besides the best and the final one. 0 keeps all.",
        minimum=0,
        may_change=True,
        situational=True,  # This key is read before the tracking of reads starts.
    )
    saving.define(
        "BACKGROUND",
        True,
        "Write periodic checkpoints in the background, while training continues.",
        may_change=True,
        situational=True,
    )
    saving.define(
        "SKIP_FROZEN",
        False,
        "Leave frozen parameters out of periodic checkpoints. A resumed run rebuilds those "
        "parameters, and verifies that they have not changed.",
        may_change=True,
    )
    board = cfg.TENSORBOARD = CfgNode()
    board.define("ENABLED", True, "Write TensorBoard events.", may_change=True)
    board.define(
        "IMAGES",
        False,
        "Log the first training inputs of each epoch as pictures, and the first validation inputs "
        "once.",
        may_change=True,
    )
    board.define(
        "HISTOGRAMS", False, "Log a histogram of each parameter after each epoch.", may_change=True
    )
    wandb = cfg.WANDB = CfgNode()
    wandb.define("ENABLED", False, "Also log to Weights & Biases.", may_change=True)
    wandb.define(
        "PROJECT",
        "",
        "The Weights & Biases project. If empty, wandb's own setting applies.",
        may_change=True,
    )
    wandb.define(
        "GROUP",
        "",
        "The name under which Weights & Biases groups this run with others.",
        may_change=True,
    )
    mlflow = cfg.MLFLOW = CfgNode()
    mlflow.define("ENABLED", False, "Also log to MLflow.", may_change=True)
    mlflow.define("EXPERIMENT", "Default", "The MLflow experiment of a new run.", may_change=True)


def _hardware(cfg: CfgNode) -> None:
    cfg.define(
        "NUM_THREADS",
        "auto",
        "The number of compute threads in each process. `auto` is `$OMP_NUM_THREADS` if that is "
        "set, and otherwise the rank's share of the cores. On resume, `auto` is the count that "
        "the run used before.",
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
        "With `DETERMINISTIC false`, let cuDNN time its kernels in training and pick the fastest.",
        may_change=True,
    )
    distributed = cfg.DISTRIBUTED = CfgNode()
    distributed.define(
        "TIMEOUT",
        1800.0,
        "How many seconds a rank waits for the others before the job is ended. A job is also "
        "ended if no process shows any activity for three times as long, even a job of one "
        "process.",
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
        "Class names or name patterns of the modules whose parameters FSDP gathers one at a time. "
        "If empty, they are the members of each outermost `ModuleList` or `Sequential`.",
        str,
        may_change=True,
        situational=True,
    )
