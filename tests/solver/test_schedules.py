import pytest
import torch
from fvcore.common.param_scheduler import LinearParamScheduler
from torch import nn

from toolkit.config import Timeline, get_cfg
from toolkit.solver import SCHEDULER_REGISTRY, OptimizerSpec, build_optimizer
from toolkit.solver.rates import RateSchedule
from toolkit.solver.schedules import wsd
from toolkit.utils import UserError

SCHEDULER_REGISTRY.register(LinearParamScheduler, name="test_fvcore")


def config(*opts):
    cfg = get_cfg()
    cfg.merge_from_list(opts)
    return cfg


def schedule(spec, steps=8, warmup=0, opts=()):
    cfg = config("SOLVER.SCHEDULER", spec, *opts)
    optimizer = build_optimizer(cfg, OptimizerSpec(nn.Linear(1, 1)))
    return RateSchedule(cfg, optimizer, Timeline(steps, 2, warmup))


def rate(built, step):
    built.apply(step)
    return built.optimizer.param_groups[0]["lr"]


COSINE_TAIL = [0.1, 0.08537, 0.05005, 0.01473]


@pytest.mark.parametrize(
    ("spec", "warmup", "opts", "expected"),
    [
        ("constant", 0, [], [0.1] * 8),
        (
            "cosine",
            0,
            [],
            [0.1, 0.0961978, 0.08537, 0.069165, 0.05005, 0.030935, 0.01473, 0.00390222],
        ),
        ("linear", 0, [], [0.1 - 0.0124875 * step for step in range(8)]),
        (
            "{NAME: polynomial, ARGS: {power: 2, min_factor: 0}}",
            0,
            [],
            [0.1, 0.05625, 0.025, 0.00625],
        ),
        ("cosine", 4, [], [0.0001, 0.025075, 0.05005, 0.075025, *COSINE_TAIL]),
        (
            "cosine",
            4,
            ["SOLVER.WARMUP_POWER", 4],
            [1e-4, 4.90234e-4, 0.00634375, 0.031709, *COSINE_TAIL],
        ),
        (
            "{NAME: multistep, ARGS: {milestones: [2ep, 3ep, 9ep]}}",
            0,
            [],
            [0.1] * 4 + [0.01] * 2 + [0.001] * 2,
        ),
        ("{NAME: multistep, ARGS: {milestones: 3}}", 2, [], [0.0001, 0.05005, 0.1, 0.01]),
        ("{NAME: sgdr, ARGS: {period: 1ep, growth: 2}}", 0, [], [0.1, 0.05005, *COSINE_TAIL]),
        (
            "{NAME: test_fvcore, ARGS: {start_value: 1, end_value: 0}}",
            0,
            [],
            [0.1, 0.075, 0.05, 0.025],
        ),
        (
            "{NAME: StepLR, ARGS: {step_size: 2, gamma: 0.5}}",
            0,
            [],
            [0.1, 0.1, 0.05, 0.05, 0.025],
        ),
    ],
)
def test_rates_are_functions_of_the_step(spec, warmup, opts, expected):
    steps = len(expected)
    built = schedule(spec, steps, warmup, opts)
    assert [rate(built, step) for step in range(steps)] == pytest.approx(expected, rel=1e-4)
    assert rate(schedule(spec, steps, warmup, opts), steps - 1) == rate(built, steps - 1)


@pytest.mark.parametrize(
    ("name", "given", "filled_in"),
    [("OneCycleLR", {"max_lr": 0.5}, {"total_steps": 8}), ("CosineAnnealingLR", {}, {"T_max": 8})],
)
def test_torchs_schedulers_are_found_by_name_and_span_the_run(name, given, filled_in):
    built = schedule({"NAME": name.lower(), "ARGS": given})
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1, momentum=0.9)
    theirs = getattr(torch.optim.lr_scheduler, name)(optimizer, **given, **filled_in)
    for step in range(8):
        assert rate(built, step) == pytest.approx(optimizer.param_groups[0]["lr"], rel=1e-12)
        assert built.optimizer.param_groups[0]["momentum"] == optimizer.param_groups[0]["momentum"]
        optimizer.step()
        theirs.step()


def test_cosine_stays_down_past_the_end():
    assert rate(schedule("cosine"), 12) == pytest.approx(1e-4)


def test_plateau_agrees_with_torch():
    ours = schedule("{NAME: plateau, ARGS: {patience: 1, gamma: 0.5}}")
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=1)
    for score in [0.1, 0.3, 0.3, 0.2, 0.30001, 0.4, 0.1, 0.1, 0.1, 0.1]:
        ours.schedule.observe(score)
        theirs.step(score)
        assert rate(ours, 0) == pytest.approx(optimizer.param_groups[0]["lr"])
    assert rate(ours, 0) == pytest.approx(0.0125)


def test_groups_go_by_module_type_and_pattern():
    model = nn.ModuleDict(
        {"bn_like": nn.Conv2d(1, 1, 1), "conv": nn.BatchNorm2d(1), "head": nn.Linear(1, 1)}
    )
    opts = ["SOLVER.WEIGHT_DECAY", 0.5, "SOLVER.DECAY_NORMS_AND_BIASES", False]
    cfg = config(*opts, "SOLVER.LR_MULTIPLIERS", "{head: 10}")
    groups = build_optimizer(cfg, OptimizerSpec(model)).param_groups
    settings = {
        p: (group["lr"], group["weight_decay"]) for group in groups for p in group["params"]
    }
    assert {name: settings[p] for name, p in model.named_parameters()} == {
        "bn_like.weight": (0.1, 0.5),
        "bn_like.bias": (0.1, 0),
        "conv.weight": (0.1, 0),
        "conv.bias": (0.1, 0),
        "head.weight": (1.0, 0.5),
        "head.bias": (1.0, 0),
    }


def test_weight_decay_is_refused_by_an_optimizer_without_it():
    cfg = config("SOLVER.OPTIMIZER", "Rprop", "SOLVER.WEIGHT_DECAY", 0.1)
    with pytest.raises(UserError, match="takes no weight_decay"):
        build_optimizer(cfg, OptimizerSpec(nn.Linear(1, 1)))


def test_wsd_is_constant_until_its_decay_whatever_the_length():
    short, long = (wsd(Timeline(steps, warmup=10), min_factor=0) for steps in (100, 200))
    assert [short(step) for step in range(81)] == [long(step) for step in range(81)] == [1] * 81
    assert [short(90), short(100), long(160), long(190)] == pytest.approx([0.5, 0, 1, 0.25])
