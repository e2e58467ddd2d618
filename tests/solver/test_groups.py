"""Groups, layer decay, closure optimizers and Muon, against plain PyTorch."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from toolkit.checkpoint import read_checkpoint
from toolkit.config import Timeline, get_cfg
from toolkit.engine import DefaultTrainer, fit
from toolkit.runs import read_rows
from toolkit.solver import SCHEDULER_REGISTRY, OptimizerSpec, build_optimizer
from toolkit.solver.rates import RateSchedule
from toolkit.testing import run_difference
from toolkit.utils import UserError

PLAIN = ["MODEL.ARGS.noisy", False, "HOOKS", "[]", "SOLVER.WEIGHT_DECAY", 0, "EMA.ENABLED", False]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def configured(*opts):
    cfg = get_cfg()
    cfg.merge_from_list(list(opts))
    return cfg


def settings_by_name(model, optimizer, key):
    found = {p: group[key] for group in optimizer.param_groups for p in group["params"]}
    return {name: found[parameter] for name, parameter in model.named_parameters()}


def fit_beside_plain(model, overrides, plain_step, steps=4):
    """Full-batch training by `fit`, and of a copy by `plain_step(copy, loss, step)`."""
    inputs, plain = torch.randn(16, 2, 3, 3), copy.deepcopy(model)
    targets = torch.randn_like(model(inputs))
    fixed = {"SOLVER.MAX_ITER": steps, "SOLVER.IMS_PER_BATCH": 16, "SOLVER.SCHEDULER": "constant"}
    fit(
        model, (inputs, targets), overrides=fixed | {"DATALOADER.SAMPLER": "sequential"} | overrides
    )

    def loss():
        plain.zero_grad()
        (value := nn.functional.mse_loss(plain(inputs), targets)).backward()
        return value

    take_step = plain_step(plain, loss)
    for step in range(steps):
        take_step(step)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=1e-5, rtol=1e-4)


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(18, 5), nn.Tanh(), nn.Linear(5, 2))


def test_groups_have_their_own_optimizer_rate_decay_schedule_and_start(tmp_path, caplog):
    def plain_step(model, loss):
        biases = torch.optim.Adam([model[1].bias, model[3].bias], 0.01)
        body = torch.optim.SGD(
            [model[1].weight], 0.05, momentum=0.9, nesterov=True, weight_decay=0.3
        )
        head = torch.optim.SGD(
            [model[3].weight], 0.1, momentum=0.9, nesterov=True, weight_decay=0.1
        )

        def take(step):
            biases.param_groups[0]["lr"] = 0.01 * (1 - step / 4)
            loss()
            for optimizer in biases, head, *([body] if step >= 2 else []):
                optimizer.step()

        return take

    linear = {"NAME": "linear", "ARGS": {"min_factor": 0}}
    groups = [
        {
            "NAME": "biases",
            "RANKS": [1],
            "OPTIMIZER": "adam",
            "LR": 0.01,
            "WEIGHT_DECAY": 0,
            "SCHEDULER": linear,
        },
        {"NAME": "body", "MATCH": "1", "LR": 0.5, "WEIGHT_DECAY": 0.3, "START": "50%"},
    ]
    settings = {"SOLVER.OPTIMIZER": "sgd", "SOLVER.BASE_LR": 0.1, "SOLVER.WEIGHT_DECAY": 0.1}
    settings |= {"SOLVER.GROUPS": groups, "SOLVER.GROUPS.body.LR": "0.05", "LOG_PERIOD": 1}
    fit_beside_plain(mlp(), settings | {"OUTPUT_DIR": "run"}, plain_step)
    assert [row["lr/body"] for row in read_rows(tmp_path / "run")] == [0, 0, 0.05, 0.05]
    assert any(
        line.split()[:3] == ["model/biases", "7", "0.01"] for line in caplog.text.splitlines()
    )


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ("{MATCH: bdy}", "Did you mean body"),
        ("{RANKS: 4}", "is empty"),
        ("{MATCH: body, RATE: 1}", "no key SOLVER.GROUPS.0.RATE"),
        ("{LR: 1}", "chooses no parameters"),
        ("{MATCH: out, OPTIMIZER: sam}", "needs a closure"),
    ],
)
def test_a_wrong_group_is_refused(toy_cfg, group, message):
    with pytest.raises(UserError, match=message):
        DefaultTrainer(toy_cfg("run", "SOLVER.GROUPS", f"[{group}]"))


def test_layer_decay_is_beits():
    vit = pytest.importorskip("timm").create_model("vit_tiny_patch16_224", depth=3, img_size=16)
    cfg = configured("SOLVER.LAYER_DECAY", 0.5, "SOLVER.BASE_LR", 16)
    rates = settings_by_name(vit, build_optimizer(cfg, OptimizerSpec(vit)), "lr")
    expected = {"cls_token": 1, "patch_embed.proj.bias": 1, "blocks.0.norm1.weight": 2}
    expected |= {"blocks.2.mlp.fc2.bias": 8, "norm.weight": 16, "head.weight": 16}
    assert {name: rates[name] for name in expected} == expected


def test_other_libraries_norms_are_spared_the_decay():
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    norm_2d = type("LayerNorm2d", (nn.Module,), {})()
    norm_2d.gain = nn.Parameter(torch.ones(4, 1, 1))
    model = nn.Sequential(llama.LlamaRMSNorm(4), norm_2d, nn.Linear(4, 1, bias=False))
    model.norm1 = nn.ParameterList([torch.ones(1, 1, 4)])
    cfg = configured("SOLVER.WEIGHT_DECAY", 1, "SOLVER.DECAY_NORMS_AND_BIASES", False)
    decays = settings_by_name(model, build_optimizer(cfg, OptimizerSpec(model)), "weight_decay")
    assert list(decays.values()) == [0, 0, 1, 0]


def test_a_specs_own_rate_beats_the_shared_optimizers():
    cfg, model = configured("SOLVER.OPTIMIZER.ARGS.lr", 0.5), mlp()
    rates = [
        build_optimizer(cfg, OptimizerSpec(model, lr)).param_groups[0]["lr"] for lr in (None, 0.1)
    ]
    assert rates == [0.5, 0.1]


@pytest.mark.parametrize(
    "build",
    [
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, [lambda t: 0.5**t, lambda t: 1 + t]),
        lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 6, eta_min=0.01),
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, [1, 2], total_steps=6),
    ],
)
def test_a_torch_scheduler_sees_every_group(build, request):
    def two_groups():
        return torch.optim.Adam([{"params": [torch.zeros(1)], "lr": lr} for lr in (0.1, 0.3)])

    SCHEDULER_REGISTRY.register(
        build, name=(name := f"test_{request.node.callspec.id}_{id(build)}")
    )
    ours, theirs = two_groups(), two_groups()
    schedule, scheduler = RateSchedule(get_cfg(), ours, Timeline(6), name), build(theirs)
    for step in range(5):
        schedule.apply(step)
        for own, other in zip(ours.param_groups, theirs.param_groups, strict=True):
            assert (own["lr"], own["betas"]) == (pytest.approx(other["lr"]), other["betas"])
        theirs.step(), scheduler.step()


def test_one_absolute_rate_does_not_undo_multipliers():
    SCHEDULER_REGISTRY.register(lr_scheduler.OneCycleLR, name="test_one_cycle")
    model, cfg = mlp(), configured("SOLVER.LR_MULTIPLIERS", {"1": 0.1})
    optimizer = build_optimizer(cfg, OptimizerSpec(model))
    spec = {"NAME": "test_one_cycle", "ARGS": {"max_lr": 2, "total_steps": 10}}
    RateSchedule(cfg, optimizer, Timeline(10), spec).apply(2)
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([0.2, 2])


@pytest.mark.parametrize("chunks", [1, 3])
def test_lbfgs_is_torchs(chunks):
    def plain_step(model, loss):
        optimizer = torch.optim.LBFGS(
            model.parameters(), 1, max_iter=3, line_search_fn="strong_wolfe"
        )
        return lambda step: optimizer.step(loss)

    settings = {
        "SOLVER.OPTIMIZER": {
            "NAME": "lbfgs",
            "ARGS": {"max_iter": 3, "line_search_fn": "strong_wolfe"},
        }
    }
    settings |= {"SOLVER.BASE_LR": 1, "SOLVER.ACCUMULATION_STEPS": chunks}
    fit_beside_plain(mlp(), settings, plain_step, steps=2)


@pytest.mark.parametrize("chunks", [1, 3])
def test_sam_follows_its_formula(chunks):
    def plain_step(model, loss):
        optimizer = torch.optim.Adam(model.parameters(), 0.01, betas=(0.5, 0.9))

        def take(step):
            loss()
            norm = torch.cat([p.grad.flatten() for p in model.parameters()]).norm()
            moves = [(p.data, 0.3 * p.grad / norm) for p in model.parameters()]
            [weight.add_(move) for weight, move in moves]
            loss()
            [weight.sub_(move) for weight, move in moves]
            optimizer.step()

        return take

    base = {"NAME": "adam", "ARGS": {"betas": [0.5, 0.9]}}
    settings = {"SOLVER.OPTIMIZER": {"NAME": "sam", "ARGS": {"rho": 0.3, "base": base}}}
    fit_beside_plain(
        mlp(), settings | {"SOLVER.BASE_LR": 0.01, "SOLVER.ACCUMULATION_STEPS": chunks}, plain_step
    )


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_muon_is_torchs_for_matrices_and_filters_and_adamw_for_the_rest(layout):
    model = nn.ModuleList([nn.Conv2d(2, 4, 3), nn.Linear(3, 5), nn.Embedding(6, 3)]).to(
        memory_format=layout
    )
    cfg = configured("SOLVER.OPTIMIZER", "muon", "SOLVER.BASE_LR", 0.02, "SOLVER.WEIGHT_DECAY", 0.1)
    ours, weights = build_optimizer(cfg, OptimizerSpec(model)), list(model.parameters())
    copies = [w.detach().flatten(min(w.ndim - 1, 1)).clone() for w in weights]
    theirs = (
        torch.optim.Muon(copies[0:3:2], 0.02, 0.1),
        torch.optim.AdamW([copies[i] for i in (1, 3, 4)], 0.02, weight_decay=0.1),
    )
    for _ in range(3):
        for weight, other in zip(weights, copies, strict=True):
            weight.grad = torch.randn_like(weight)
            other.grad = weight.grad.reshape(other.shape).clone()
        for optimizer in ours, *theirs:
            optimizer.step()
    torch.testing.assert_close(
        [w.reshape(c.shape) for w, c in zip(weights, copies, strict=True)], copies
    )


@pytest.mark.parametrize(
    "opts",
    [
        ["SOLVER.OPTIMIZER", "{NAME: lbfgs, ARGS: {max_iter: 3}}", "SOLVER.WEIGHT_DECAY", 0],
        ["SOLVER.OPTIMIZER", "{NAME: sam, ARGS: {base: muon}}"],
        [
            "SOLVER.GROUPS",
            "[{RANKS: 2, OPTIMIZER: muon, START: 7}, "
            "{MATCH: out, SCHEDULER: {NAME: plateau, ARGS: {patience: 0, threshold: 9}}}]",
            "DATASETS.VAL",
            "{NAME: toy_points_test, ARGS: {seed: 2}}",
        ],
    ],
)
def test_they_resume_exactly_and_batch_norm_sees_each_batch_once(train, opts):
    train("broken", *opts, fault="SIGTERM@8")
    assert run_difference(whole := train("whole", *opts), train("broken", *opts)) is None
    assert read_checkpoint(whole / "model_final.pth")["model"]["body.1.num_batches_tracked"] == 12


@pytest.mark.parametrize(
    "optimizer", ["sam", "{NAME: lbfgs, ARGS: {max_iter: 3, line_search_fn: strong_wolfe}}"]
)
def test_closures_are_the_same_on_two_processes(train, job, tmp_path, optimizer):
    opts = [*PLAIN, "SOLVER.OPTIMIZER", optimizer, "SOLVER.MAX_ITER", 3, "SOLVER.IMS_PER_BATCH", 11]
    two = job("two", *opts, "SOLVER.ACCUMULATION_STEPS", 2, procs=2)
    one = read_checkpoint(train("one", *opts) / "model_final.pth")["model"]
    two.wait()
    found = read_checkpoint(tmp_path / "two/model_final.pth")["model"]
    torch.testing.assert_close(found, one, atol=1e-4, rtol=1e-3)


def test_a_group_with_a_stop_runs_its_schedule_until_then_and_is_frozen_after():
    def plain_step(plain, loss):
        groups = [{"params": layer.parameters()} for layer in (plain[1], plain[3])]
        optimizer = torch.optim.SGD(groups, 0.1, 0.9, nesterov=True, weight_decay=0.01)

        def step(number):
            for group, length in zip(optimizer.param_groups, (2, 4), strict=True):
                group["lr"] = 0.1 * max(1 - number / length, 0)
            loss()
            optimizer.step()

        return step

    model, passes = mlp(), []
    model[1].bias.register_hook(lambda gradient: passes.append(1))
    overrides = {
        "SOLVER.SCHEDULER": {"NAME": "linear", "ARGS": {"min_factor": 0}},
        "SOLVER.OPTIMIZER": "sgd",
        "SOLVER.BASE_LR": 0.1,
        "SOLVER.WEIGHT_DECAY": 0.01,
        "SOLVER.GROUPS": [{"MATCH": "1", "STOP": "50%"}],
    }
    fit_beside_plain(model, overrides, plain_step)
    assert len(passes) == 2 and model[1].bias.requires_grad


def test_a_stop_must_come_after_the_start():
    overrides = {"SOLVER.GROUPS": [{"MATCH": "1", "START": 2, "STOP": 2}]}
    with pytest.raises(UserError, match=r"STOP of group0 is step 2. Set it later than its START"):
        fit_beside_plain(mlp(), overrides, None)


def test_muon_with_normalised_weights_in_float32_follows_the_formula():
    layer = nn.Conv2d(3, 8, 3, bias=False)
    arguments = {"momentum": 0.6, "ns_steps": 3, "normalize_weights": True, "precision": "float32"}
    cfg = configured("SOLVER.OPTIMIZER", {"NAME": "muon", "ARGS": arguments})
    optimizer = build_optimizer(cfg, OptimizerSpec(layer))
    weight, velocity = layer.weight.detach().double().flatten(1), 0
    for _ in range(3):
        layer.weight.grad = torch.randn_like(layer.weight)
        gradient = layer.weight.grad.double().flatten(1)
        optimizer.step()
        velocity = 0.6 * velocity + gradient
        left, values, right = torch.linalg.svd(gradient + 0.6 * velocity, full_matrices=False)
        values = values / values.norm()
        for _ in range(3):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        weight = weight * 8**0.5 / weight.norm() - 0.1 * (left * values) @ right
    torch.testing.assert_close(layer.weight.flatten(1), weight.float())
