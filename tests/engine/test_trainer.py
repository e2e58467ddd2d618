"""The loop's arithmetic and order of calls, against plain PyTorch."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from toolkit.checkpoint import read_checkpoint
from toolkit.config import load_config
from toolkit.engine import DefaultTrainer, HookBase, Writer, load_task
from toolkit.engine.ema import ema_decay
from toolkit.modeling import LOSS_REGISTRY
from toolkit.runs import read_rows, read_status
from toolkit.solver import OPTIMIZER_REGISTRY, OptimizerSpec
from toolkit.tasks import TASK_REGISTRY, Phase, Task
from toolkit.utils import UserError, events
from toolkit.utils.errors import RunError

PLAIN = ["MODEL.ARGS.noisy", False, "HOOKS", "[]", "LOG_PERIOD", 1]


def with_hook(**methods):
    """A trainer class with one more hook, made of these methods."""
    hook = type("Extra", (HookBase,), methods)

    class Trainer(DefaultTrainer):
        def build_hooks(self):
            return [*super().build_hooks(), hook()]

    return Trainer


@pytest.mark.parametrize("accumulation", [1, 5])
@pytest.mark.parametrize("weight", [None, [1.0, 5.0, 0.2]])
def test_it_equals_a_plain_loop(toy_cfg, accumulation, weight):
    opts = ["SOLVER.ACCUMULATION_STEPS", accumulation, "SOLVER.CLIP_GRAD_NORM", 0.6]
    opts += ["SOLVER.SCHEDULER", "constant", "SOLVER.WARMUP", 0, "LOSS.ARGS.weight", weight]
    batches = []
    record = with_hook(
        before_step=lambda self: batches.append([c.batch for c in self.trainer.chunks])
    )
    trainer = record(toy_cfg("run", *PLAIN, *opts, "EMA.WARMUP", "none", "EMA.DECAY", 0.9))
    model = copy.deepcopy(trainer.model)
    average = copy.deepcopy(model.state_dict())
    trainer.train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, weight_decay=0.01)
    for row, chunks in zip(read_rows(trainer.output_dir), batches, strict=True):
        inputs, labels = map(torch.cat, zip(*chunks, strict=True))
        loss = F.cross_entropy(model(inputs), labels, weight and torch.tensor(weight))
        optimizer.zero_grad()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.6)
        optimizer.step()
        average = {k: 0.9 * average[k] + 0.1 * v for k, v in model.state_dict().items()}
        assert [row["loss"], row["grad_norm"]] == pytest.approx(
            [loss.item(), norm.item()], rel=1e-3
        )
    saved = torch.load(trainer.output_dir / "model_final.pth", weights_only=True)
    torch.testing.assert_close(saved["model"], dict(model.state_dict()), rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(saved["ema"], average, rtol=1e-3, atol=1e-4)
    model.load_state_dict(average)
    test = trainer.task.build_eval_datasets("TEST")["toy_points_test"]
    expected = F.cross_entropy(model(test.inputs), test.labels, weight and torch.tensor(weight))
    assert row["toy_points_test/loss"] == pytest.approx(expected.item(), rel=1e-3)


def test_ema_warm_ups(toy_cfg):
    power = toy_cfg("run", "EMA.WARMUP", "power", "EMA.DECAY", 0.9999).EMA
    decays = [ema_decay(power, update) for update in (1, 2, 11, 1001)]
    assert decays == pytest.approx([0, 0.370054, 0.7978362, 0.990009], rel=1e-5)
    assert [ema_decay(toy_cfg().EMA, update) for update in (1, 10**6)] == [2 / 11, 0.999]


def test_the_order_of_calls_across_a_resume(train):
    calls = []
    moments = [name for name in vars(HookBase) if name.startswith(("before", "after"))]

    def recorder(name):
        return lambda self, *args: calls.append(f"{name}{self.trainer.iter}")

    trainer = with_hook(**{name: recorder(name) for name in moments})
    opts = ["SOLVER.IMS_PER_BATCH", 25, "SOLVER.MAX_ITER", 3]
    train("run", *opts, trainer=trainer, fault="SIGTERM@0")
    train("run", *opts, trainer=trainer)
    assert " ".join(calls) == (
        "before_train0 before_epoch0 before_step0 after_backward0 after_step0 "
        "before_train1 before_step1 after_backward1 after_step1 after_epoch1 "
        "before_eval1 after_eval1 "
        "before_epoch2 before_step2 after_backward2 after_step2 after_epoch2 "
        "before_eval2 after_eval2 "
        "after_train2"
    )


def test_rows_hold_means_since_the_last_row(train):
    each = [row["loss"] for row in read_rows(train("each", *PLAIN))]
    rows = read_rows(
        train("sparse", *PLAIN, "LOG_PERIOD", 5, "TEST.EVAL_PERIOD", 7, "TEST.EVAL_FIRST", True)
    )
    assert [(row["iteration"], row["epoch"]) for row in rows] == [
        (-1, 0),
        (4, 1),
        (6, 1),
        (9, 2),
        (11, 2),
    ]
    assert rows[3]["loss"] == pytest.approx(sum(each[7:10]) / 3)
    assert ["toy_points_test/accuracy" in row for row in rows] == [True, False, True, False, True]


def test_with_validation_data_the_best_weights_are_tested(train, toy_cfg):
    opts = ["DATASETS.VAL", "toy_points_train", "TEST.BEST_METRIC", "loss", "TEST.BEST_MODE", "max"]
    folder = train("run", *opts)
    assert (
        read_checkpoint(folder / "model_best.pth")["iteration"] == 3
    )  # the worst loss is the first
    results = json.loads((folder / "results.json").read_text())
    best = DefaultTrainer.test(toy_cfg("run", *opts))
    last = DefaultTrainer.test(toy_cfg("run", *opts, "MODEL.WEIGHTS", folder / "model_final.pth"))
    assert results["toy_points_test"] == best["toy_points_test"] != last["toy_points_test"]
    assert not any("toy_points_test/loss" in row for row in read_rows(folder))
    history = (folder / "eval" / "results_history.jsonl").read_text().splitlines()
    assert [json.loads(line)["iteration"] for line in history] == [3, 11]


def test_eval_only_writes_only_under_eval_and_needs_weights(train, toy_cfg):
    with pytest.raises(UserError, match="no weights to evaluate"):
        DefaultTrainer.test(toy_cfg())
    folder = train()
    before = {path: path.read_bytes() for path in folder.iterdir()}
    results = DefaultTrainer.test(toy_cfg())
    assert results == json.loads((folder / "results.json").read_text())
    assert results != DefaultTrainer.test(toy_cfg("run", "MODEL.WEIGHTS_KIND", "raw"))
    assert {path: path.read_bytes() for path in folder.iterdir() if path.name != "eval"} == before
    capped = DefaultTrainer.test(toy_cfg("run", "TEST.MAX_BATCHES", 2))
    assert capped["toy_points_test"]["num_samples"] == 8


def test_evaluating_a_fine_tuned_run_scores_its_own_weights(train, toy_cfg):
    opts = ["MODEL.WEIGHTS", train("base") / "model_final.pth"]
    results = json.loads((train("tuned", *opts) / "results.json").read_text())
    assert DefaultTrainer.test(toy_cfg("tuned", *opts)) == results


def test_a_new_head_is_refused_for_evaluation(train, toy_cfg, tmp_path):
    weights = read_checkpoint(train("base") / "model_final.pth")["model"]
    torch.save({k: v for k, v in weights.items() if "out" not in k}, tmp_path / "headless.pth")
    opts = ["MODEL.WEIGHTS", tmp_path / "headless.pth"]
    with pytest.raises(UserError, match=r"missing: out.weight"):
        DefaultTrainer.test(toy_cfg("scored", *opts))
    log = (train("tuned", *opts) / "log.txt").read_text()
    assert "New head: out.weight" in log and "WARNING" not in log


def test_frozen_layers_and_their_statistics_stay(toy_cfg):
    trainer = DefaultTrainer(toy_cfg("run", "SOLVER.FREEZE", "body.[01]"))
    before = copy.deepcopy(trainer.model.state_dict())
    trainer.train()
    moved = {
        name for name, value in trainer.model.state_dict().items() if (value != before[name]).any()
    }
    assert moved == {"body.4.weight", "body.4.bias", "out.weight", "out.bias"}


def test_recomputing_activations_changes_nothing_but_the_passes(toy_cfg):
    passes, states = [], []
    for name, opts in (
        ("stored", []),
        ("recomputed", ["MODEL.CHECKPOINT_ACTIVATIONS", "Sequential"]),
    ):
        trainer = DefaultTrainer(toy_cfg(name, "DATASETS.TEST", "[]", *opts))
        trainer.model.body[0].register_forward_hook(lambda *_, name=name: passes.append(name))
        trainer.train()
        states.append(trainer.model.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert (passes.count("stored"), passes.count("recomputed")) == (12, 24)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_autocast_computes_in_low_precision(train, dtype):
    seen = set()
    trainer = with_hook(after_step=lambda self: seen.add(self.trainer.task.outputs.dtype))
    train("run", "SOLVER.AMP.ENABLED", True, "SOLVER.AMP.DTYPE", dtype, trainer=trainer)
    assert seen == {getattr(torch, dtype)}


def poison_inputs(*steps):
    def before_step(self):
        if self.trainer.iter in steps:
            self.trainer.batch[0].fill_(torch.nan)

    return with_hook(before_step=before_step)


def poison_gradient(self):
    if self.trainer.iter == 5:
        self.trainer.model.out.bias.grad.fill_(torch.inf)


def poison_weight(self):
    if self.trainer.iter == 5:
        self.trainer.model.out.bias.data[0] = torch.inf


@pytest.mark.parametrize(
    ("trainer", "message"),
    [
        (poison_inputs(5), "The training data of step 5 has a NaN"),
        (with_hook(after_backward=poison_gradient), "At step 5, the gradient norm is inf"),
        (with_hook(after_step=poison_weight), "At step 5, the weight model.out.bias is inf"),
    ],
)
def test_what_is_not_finite_stops_the_run_unsaved(train, tmp_path, trainer, message):
    with pytest.raises(UserError if "data" in message else RunError, match=message):
        train("run", "SOLVER.CHECKPOINT_PERIOD", 1, trainer=trainer)
    assert (tmp_path / "run" / "last_checkpoint").read_text() == "model_0000004.pth"
    assert message in read_status(tmp_path / "run")["error"]


def test_bad_steps_can_be_skipped_up_to_a_count(train):
    folder = train("two", "SOLVER.SKIP_NONFINITE_STEPS", 2, trainer=poison_inputs(2, 5))
    assert max(row.get("skipped_steps", 0) for row in read_rows(folder)) == 2
    assert all(
        v.isfinite().all() for v in read_checkpoint(folder / "model_final.pth")["model"].values()
    )
    with pytest.raises(RunError, match="At step 7"):
        train("three", "SOLVER.SKIP_NONFINITE_STEPS", 2, trainer=poison_inputs(2, 5, 7))


def test_a_float16_overflow_is_not_fatal(train):
    opts = ["SOLVER.AMP.ENABLED", True, "SOLVER.AMP.DTYPE", "float16"]
    overflow = with_hook(
        before_train=lambda self: self.trainer.model.out.bias.register_hook(
            lambda grad: grad * (torch.inf if self.trainer.iter == 5 else 1)
        )
    )
    state = read_checkpoint(train("run", *opts, trainer=overflow) / "model_final.pth")
    assert state["trainer"]["scalers"]["train"]["scale"] < 65536
    assert state["model"]["out.bias"].isfinite().all()


def test_running_out_of_memory_names_the_cure(train):
    greedy = with_hook(after_backward=lambda self: torch.empty(2**55))
    with pytest.raises(UserError, match=r"SOLVER.ACCUMULATION_STEPS"):
        train(trainer=greedy)


def test_state_that_would_not_load_is_refused_before_step_1(train, tmp_path):
    with pytest.raises(UserError, match=r"hooks.Extra.where is a pathlib"):
        train(trainer=with_hook(state_dict=lambda self: {"where": tmp_path}))
    assert read_rows(tmp_path / "run") == []


def test_one_call_reaches_the_writers_and_a_broken_writer_ends_nothing(train, capsys):
    def after_epoch(self):
        events.log("mine", torch.tensor(2.5))
        events.log("picture", torch.rand(5, 1, 4, 4), "image")
        events.log("film", torch.rand(3, 3, 4, 4), "video")
        events.log("words", "# one\n<b>two", "text")
        events.log("spread", torch.tensor([1.0, 2.0, torch.nan]), "histogram")

    class Broken(Writer):
        def write_row(self, row):
            raise OSError("no route to the dashboard")

    class Trainer(with_hook(after_epoch=after_epoch)):
        def build_writers(self):
            return [Broken(), *super().build_writers()]

    folder = train(
        "run", "TENSORBOARD.ENABLED", True, "TENSORBOARD.HISTOGRAMS", True, trainer=Trainer
    )
    assert [row["iteration"] for row in read_rows(folder) if row.get("mine") == 2.5] == [3, 7, 11]
    board = EventAccumulator(str(folder / "running")).Reload()
    assert [event.step for event in board.Images("picture")] == [3, 7, 11]
    assert board.Images("film")[0].encoded_image_string.startswith(b"GIF")
    assert board.Histograms("spread")[0].histogram_value.num == 2
    assert board.Tensors("words/text_summary")[0].tensor_proto.string_val == [
        b"    # one\n    <b>two"
    ]
    assert "weights/out.weight" in board.Tags()["histograms"]
    assert "Broken is switched off" in capsys.readouterr().out


@TASK_REGISTRY.register(name="test_game")
class Game(Task):
    """Two players and no data. The leader's loss flows through the follower."""

    needs_data = False

    def __init__(self, cfg, info):
        super().__init__(cfg, info)
        self.model, self.follower = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
        nn.init.constant_(self.model.weight, 2.0), nn.init.constant_(self.follower.weight, 3.0)

    def lead(self, count):
        return {
            "gain": self.follower(self.model(torch.ones(count, 1))).mean(),
            "fee": torch.tensor(1.0),
        }

    def phases(self):
        follow = Phase("follow", lambda count: self.follower.weight.sum(), ["follower"])
        return [Phase("lead", self.lead, every=2), follow]

    def optimizer_specs(self):
        return {
            "model": OptimizerSpec(self.model),
            "follower": OptimizerSpec(self.follower, lr=0.5),
        }


def test_phases_step_their_own_optimizers(train):
    opts = [
        "TASK",
        "test_game",
        "DATASETS",
        "{TRAIN: [], TEST: []}",
        "HOOKS",
        "[]",
        "LOG_PERIOD",
        1,
    ]
    opts += [
        "SOLVER",
        "{OPTIMIZER: SGD, SCHEDULER: constant, BASE_LR: 0.1, WEIGHT_DECAY: 0, WARMUP: 0}",
    ]
    opts += ["SOLVER.OPTIMIZER.ARGS", "{momentum: 0, nesterov: false}"]
    with pytest.raises(UserError, match=r"Set SOLVER.MAX_ITER"):
        train("run", *opts)
    folder = train("run", *opts, "SOLVER.MAX_ITER", 2)
    state = read_checkpoint(folder / "model_final.pth")
    assert state["task"]["follower.weight"].item() == pytest.approx(2.0)
    assert state["model"]["weight"].item() == pytest.approx(2 - 0.1 * 2.5)
    assert state["ema"]["weight"].item() == pytest.approx(2 - 0.25 * 9 / 11)  # one update, not two
    first, second = read_rows(folder)
    assert "loss/lead" not in first and first["lr/follower"] == 0.5
    assert [second[k] for k in ("loss/lead/gain", "loss/lead", "loss/follow")] == [5, 6, 2.5]


def test_a_task_loads_from_its_checkpoint_alone(train, toy_file):
    path = train() / "model_final.pth"
    task = load_task(path, plugins=[str(toy_file.with_suffix(".py"))])
    assert not task.training and task.info["classes"] == ["a", "b", "c"]
    torch.testing.assert_close(dict(task.model.state_dict()), read_checkpoint(path)["ema"])


def test_the_run_appears_in_the_hparams_view(train, tmp_path):
    from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
    from tensorboard.context import RequestContext
    from tensorboard.plugins import base_plugin
    from tensorboard.plugins.hparams import backend_context, get_experiment

    train("a", "TENSORBOARD.ENABLED", True)
    train("b", "TENSORBOARD.ENABLED", True, "MODEL.ARGS.width", 5)
    runs = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory(str(tmp_path)).Reload()
    provider = data_provider.MultiplexerDataProvider(runs, str(tmp_path))
    context = backend_context.Context(base_plugin.TBContext(data_provider=provider))
    request = get_experiment.api_pb2.GetExperimentRequest()
    experiment = get_experiment.Handler(RequestContext(), context, "", request).run()
    assert {"SOLVER.BASE_LR", "MODEL.ARGS.width"} <= {info.name for info in experiment.hparam_infos}
    assert "result/toy_points_test/accuracy" in {info.name.tag for info in experiment.metric_infos}


def test_the_profiler_writes_a_trace(train):
    folder = train("run", "HOOKS", "{NAME: profiler, ARGS: {start: 1, steps: 2}}")
    trace = json.loads((folder / "profile" / "trace_rank0.json").read_text())
    assert sum("Optimizer.step" in event.get("name", "") for event in trace["traceEvents"]) == 2


@pytest.mark.slow
def test_a_compiled_model_trains_alike_and_saves_plain_names(train):
    eager, compiled = train("eager", *PLAIN), train("compiled", *PLAIN, "MODEL.COMPILE", True)
    models = [read_checkpoint(folder / "model_final.pth")["model"] for folder in (eager, compiled)]
    torch.testing.assert_close(*models, rtol=1e-3, atol=1e-4)


def test_a_gradient_that_no_scale_makes_finite_is_fatal(train):
    opts = ["SOLVER.AMP", "{ENABLED: true, DTYPE: float16}", "SOLVER.MAX_ITER", 40]
    broken = with_hook(
        before_train=lambda self: self.trainer.model.out.bias.register_hook(lambda g: g * torch.nan)
    )
    with pytest.raises(RunError, match="At step 31, the gradient norm is nan"):
        train("run", *opts, trainer=broken)


def test_a_hook_can_replace_the_batch_and_the_rate(train):
    def before_step(self):
        inputs, labels = self.trainer.batch
        self.trainer.batch = inputs, torch.zeros_like(labels)
        self.trainer.optimizers["model"].param_groups[0]["lr"] = 0.25

    rows = read_rows(train("run", *PLAIN, trainer=with_hook(before_step=before_step)))
    assert rows[-1]["loss"] < 0.01 and {row["lr"] for row in rows} == {0.25}


def test_unfreezing_late_is_refused_and_the_cure_works(train, toy_cfg):
    def before_step(self):
        self.trainer.model.body.requires_grad_(self.trainer.iter >= 6)
        seen.append(self.trainer.model.body[0].weight.sum().item())

    seen, trainer = [], with_hook(before_step=before_step)
    train("cured", trainer=trainer)
    assert len(set(seen[:7])) == 1 and len(set(seen[6:])) == 6
    with pytest.raises(UserError, match=r"model.body.0.weight joined training"):
        train("refused", "SOLVER.FREEZE", "body", trainer=trainer)


def test_an_optimizer_with_kwargs_and_a_plain_function_as_loss(toy_cfg):
    @OPTIMIZER_REGISTRY.register(name="test_passing_on")
    class PassingOn(torch.optim.AdamW):
        def __init__(self, params, flavour=1, **kwargs):
            super().__init__(params, **kwargs)

    LOSS_REGISTRY.register(
        lambda outputs, targets, level=1.0: outputs.sum() * 0 + level, name="test_flat"
    )
    opts = ["SOLVER.OPTIMIZER", "test_passing_on", "SOLVER.WEIGHT_DECAY", 0]
    trainer = DefaultTrainer(toy_cfg("run", *opts, "LOSS", "{NAME: test_flat, ARGS: {level: 7}}"))
    (group,) = trainer.optimizers["model"].param_groups
    assert (group["lr"], group["weight_decay"]) == (0.02, 0)
    assert trainer.train()["toy_points_test"]["loss"] == 7


def test_input_images_reach_tensorboard(tmp_path):
    opts = ["OUTPUT_DIR", tmp_path, "SOLVER.MAX_ITER", 2, "TEST.MAX_BATCHES", 1]
    DefaultTrainer(load_config("quickstart", [*opts, "TENSORBOARD.IMAGES", True])).train()
    board = EventAccumulator(str(tmp_path / "running")).Reload()
    (picture,), (held_out,) = (
        board.Images("inputs"),
        board.Images("inputs/fashion_mnist_sample_test"),
    )
    assert held_out.encoded_image_string != picture.encoded_image_string
    assert (picture.step, picture.width) == (0, 8 * 30 + 2)  # eight images across, with gaps
