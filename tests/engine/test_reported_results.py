"""A run reports the weights that it should, and never answers a new question with an old result."""

import json
import logging
import math
import shutil

import pytest
import torch

from toolkit.checkpoint import load_weights, read_checkpoint
from toolkit.data import DATASET_REGISTRY
from toolkit.engine import DefaultTrainer, HookBase, fit, load_task
from toolkit.evaluation import EVALUATOR_REGISTRY, GatheringEvaluator
from toolkit.runs import RunFolder, read_rows, weights_path
from toolkit.testing import run_difference
from toolkit.utils import UserError

VAL = ["DATASETS.VAL", "{NAME: toy_points_test, ARGS: {seed: 2}}"]
# The highest loss is the first, so the best weights are not the last.
EARLY_BEST = [*VAL, "TEST.BEST_METRIC", "loss", "TEST.BEST_MODE", "max"]
OTHER_TEST = ["DATASETS.TEST", "{NAME: toy_points_test, ARGS: {seed: 5, size: 31}}"]
SILENCING = """
from toolkit.data import DATASET_REGISTRY
from toolkit.engine import HOOK_REGISTRY, HookBase

@HOOK_REGISTRY.register()
class Silencing(HookBase):
    def after_train(self):
        for parameter in self.trainer.model.out.parameters():
            parameter.detach().zero_()
"""


def with_hook(**methods):
    hook = type("Extra", (HookBase,), methods)

    class Trainer(DefaultTrainer):
        def build_hooks(self):
            return [*super().build_hooks(), hook()]

    return Trainer


def contents(folder):
    return {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_test_data_is_plotted_and_chooses_nothing(train):
    one, other = train("one"), train("other", *OTHER_TEST)
    assert sum("toy_points_test/accuracy" in row for row in read_rows(one)) == 3
    assert not (one / "model_best.pth").exists()
    assert RunFolder(one).weights() == one / "model_final.pth"
    weights = [read_checkpoint(folder / "model_final.pth")["ema"] for folder in (one, other)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    "opts",
    [
        ["TEST.PATIENCE", 2],
        ["SOLVER.SCHEDULER", "plateau"],
        ["SOLVER.GROUPS", "[{MATCH: out.*, SCHEDULER: plateau}]"],
    ],
    ids=lambda opts: opts[0],
)
def test_what_a_score_would_steer_needs_validation_data(toy_cfg, opts):
    with pytest.raises(UserError, match="needs validation data"):
        DefaultTrainer(toy_cfg("run", *opts))


@EVALUATOR_REGISTRY.register(name="test_wobble")
class Wobble(GatheringEvaluator):
    def compute(self, outputs, targets):
        return {"wobble": torch.nn.functional.cross_entropy(outputs, targets).item()}


def test_a_metric_of_unknown_direction_is_refused_before_training(train, tmp_path):
    opts = [*VAL, "TEST.EVALUATORS", "test_wobble"]
    with pytest.raises(UserError, match=r"wobble would choose .* TEST.BEST_MODE"):
        train("run", *opts)
    assert read_rows(tmp_path / "run") == []
    folder = train("run", *opts, "TEST.BEST_MODE", "min")
    scores = {row["iteration"]: row.get("toy_points_test/wobble", 9) for row in read_rows(folder)}
    assert RunFolder(folder).reported()["iteration"] == min(scores, key=scores.get)
    train("chooses nothing", "TEST.EVALUATORS", "test_wobble")


def test_a_runs_folder_stands_for_its_reported_weights(train, toy_cfg, toy_file):
    folder = train("run", *EARLY_BEST)
    best = read_checkpoint(folder / "model_best.pth")
    assert best["iteration"] == 3
    task = load_task(folder, [str(toy_file.with_suffix(".py"))])
    torch.testing.assert_close(dict(task.model.cpu().state_dict()), best["ema"], rtol=0, atol=0)
    task.model.out.reset_parameters()
    load_weights(task.model, folder)
    assert torch.equal(task.model.out.weight, best["ema"]["out.weight"])
    scored = DefaultTrainer.test(toy_cfg("elsewhere", "MODEL.WEIGHTS", folder))
    assert scored["toy_points_test"] == RunFolder(folder).results()["toy_points_test"]
    finished = DefaultTrainer(toy_cfg("run", *EARLY_BEST), resume=True)
    finished.train()
    assert torch.equal(finished.model.out.weight.cpu(), best["ema"]["out.weight"])


@pytest.mark.parametrize("opts", [[], EARLY_BEST], ids=["last", "best"])
def test_weights_changed_after_training_are_scored_and_saved(train, toy_cfg, opts):
    def after_train(self):
        self.trainer.model.out.weight.data *= -1
        self.trainer.model.out.bias.data *= -1

    opts, trainer = [*opts, "SOLVER.SCHEDULER", "constant"], with_hook(after_train=after_train)
    plain, folder = train("plain", *opts), train("run", *opts, trainer=trainer)
    expected = -read_checkpoint(plain)["ema"]["out.weight"]
    assert RunFolder(folder).weights() == folder / "model_final.pth"
    assert torch.equal(read_checkpoint(folder)["model"]["out.weight"], expected)
    results = RunFolder(folder).results()
    assert all(each["loss"] > RunFolder(plain).results()[n]["loss"] for n, each in results.items())
    assert DefaultTrainer.test(toy_cfg("run", *opts)).items() <= results.items()

    # Neither another test set nor more steps may start from the changed weights.
    train("run", *opts, *OTHER_TEST, trainer=trainer)
    assert torch.equal(read_checkpoint(folder)["model"]["out.weight"], expected)
    longer = [*opts, "SOLVER.MAX_EPOCHS", 4]
    runs = [train(name, *longer, trainer=trainer) for name in ("run", "whole")]
    assert run_difference(*runs) is None


@pytest.mark.parametrize("data", [[], ["DATASETS.TEST", "[]"]], ids=["scored", "not scored"])
def test_what_a_hook_sets_before_an_evaluation_is_saved_and_bends_nothing(train, data):
    def before_eval(self):
        assert self.trainer.model.training
        self.trainer.model.body[1].running_mean.fill_(torch.rand(()) + 5)

    opts = [*data, "HOOKS", "[]", "TEST.EVAL_PERIOD", 3]
    folder = train("run", *opts, trainer=with_hook(before_eval=before_eval))
    ours, plain = read_checkpoint(folder), read_checkpoint(train("plain", *opts))
    assert ours["ema"]["body.1.running_mean"].min() >= 5
    torch.testing.assert_close(ours["model"], plain["model"], rtol=0, atol=0)


def test_an_average_that_would_stay_untrained_is_refused(toy_cfg):
    with pytest.raises(UserError, match="still be 99% the initial weights"):
        DefaultTrainer(toy_cfg("run", "EMA.WARMUP", "none"))


def test_an_untrained_average_is_never_the_best(train):
    folder = train("run", *EARLY_BEST, "EMA.WARMUP", "none", "EMA.DECAY", 0.8)
    assert 0.8**4 > 1 / 3 > 0.8**8
    assert RunFolder(folder).reported()["iteration"] == 7


@pytest.mark.parametrize(
    "change",
    [
        ["SOLVER.BASE_LR", 0.05],
        ["SOLVER.WEIGHT_DECAY", 0.5],
        ["SOLVER.OPTIMIZER.ARGS.lr", 0.5],
        ["SOLVER.MAX_EPOCHS", 2],
        ["TEST.PATIENCE", 1],
        ["TEST.EVAL_PERIOD", 1],
        ["SOLVER.ACCUMULATION_STEPS", 2],
    ],
    ids=lambda change: change[0],
)
def test_a_finished_run_refuses_other_training(train, change):
    folder = train("run", *VAL)
    before = contents(folder)
    with pytest.raises(UserError, match=f"taken its last step.*\\n  {change[0]}"):
        train("run", *VAL, *change)
    assert contents(folder) == before


def test_a_run_keeps_the_weights_that_it_started_from(train, tmp_path):
    one, other = train("one") / "model_final.pth", train("other", "SEED", 1) / "model_final.pth"
    train("run", "MODEL.WEIGHTS", one, fault="SIGTERM@5")
    with pytest.raises(UserError, match=r"cannot change .*\n  MODEL.WEIGHTS"):
        train("run", "MODEL.WEIGHTS", other)
    train("run", "MODEL.WEIGHTS", shutil.copy(one, tmp_path / "copy.pth"))


@pytest.mark.parametrize("form", ["file", "folder"])
@pytest.mark.parametrize("fault", ["", "SIGTERM@5"], ids=["finished", "stopped"])
def test_weights_that_were_replaced_in_place_are_refused(train, tmp_path, form, fault):
    file = tmp_path / "pytorch_model.bin"
    opts = ["MODEL.WEIGHTS", file if form == "file" else tmp_path]
    weights = read_checkpoint(train("source"))["model"]
    torch.save(weights, file)
    train("run", *opts, fault=fault)
    original = file.read_bytes()
    weights["out.bias"][0] += 1
    torch.save(weights, file)
    with pytest.raises(UserError, match="WEIGHTS: replaced"):
        train("run", *opts)
    file.unlink()  # The run needs the file no longer, and still remembers it.
    results = RunFolder(train("run", *opts)).results()
    torch.save(weights, file)
    with pytest.raises(UserError, match="WEIGHTS: replaced"):
        train("run", *opts)
    file.write_bytes(original)
    assert RunFolder(train("run", *opts)).results() == results


@pytest.mark.parametrize("size", [23, 16, 8, 200])
def test_validation_on_the_test_data_is_warned_of(train, caplog, size):
    train("run", "DATASETS.VAL", f"{{NAME: toy_points_test, ARGS: {{size: {size}}}}}")
    points = DATASET_REGISTRY.get("toy_points_test")
    shared = int((points(size).inputs[:, None] == points().inputs).all(2).sum())
    assert f"have the same samples, {shared} in all" in caplog.text


def test_fit_warns_of_a_copy_of_the_test_data_but_not_of_a_few_common_samples(tmp_path, caplog):
    inputs = torch.randn(100, 3, generator=torch.Generator().manual_seed(0))

    def run(name, val, test):
        train, val, test = ((inputs[rows], inputs[rows, :1]) for rows in (range(40), val, test))
        options = {"loss": "mse", "epochs": 1, "batch_size": 8, "output_dir": tmp_path / name}
        return fit(torch.nn.Linear(3, 1), train, val=val, test=test, **options)

    assert run("few", range(40, 70), range(67, 100))["test"]["num_samples"] == 33
    assert "have the same samples" not in caplog.text
    run("shuffled", range(40, 70), range(69, 39, -1))
    assert "have the same samples, 30 in all" in caplog.text


@pytest.mark.parametrize("opts", [[], EARLY_BEST], ids=["last", "best"])
def test_a_finished_run_scores_another_test_set(train, opts, caplog):
    first = RunFolder(train("run", *opts)).results()
    expected = RunFolder(train("direct", *opts, *OTHER_TEST)).results()
    assert expected["toy_points_test"]["num_samples"] == 31
    assert RunFolder(train("run", *opts, *OTHER_TEST)).results() == expected
    assert RunFolder(train("run", *opts)).results() == first
    history = (train("run", *opts) / "results_history.jsonl").read_text().splitlines()
    assert [json.loads(line)["results"] for line in history] == [first, expected, first]
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_finished_run_does_not_answer_for_edited_code(train, tmp_path):
    plugin = tmp_path / "edited_plugin.py"
    plugin.write_text("WEIGHT = 1\n")
    train("run", "PLUGINS", plugin)
    train("run", "PLUGINS", plugin)
    plugin.write_text("WEIGHT = 20\n")
    with pytest.raises(UserError, match=r"code of the plugin edited_plugin.py: edited"):
        train("run", "PLUGINS", plugin)


def test_a_finished_run_does_not_answer_for_another_plugin(train, tmp_path):
    texts = {"first_plugin.py": "A = 1", "renamed_plugin.py": "A = 1", "other_plugin.py": "A = 2"}
    for name, text in texts.items():
        (tmp_path / name.removesuffix(".py")).mkdir()
        (tmp_path / name.removesuffix(".py") / name).write_text(text)
    first, renamed, other = (tmp_path / name.removesuffix(".py") / name for name in texts)
    train("run", "PLUGINS", first)
    train("run", "PLUGINS", renamed)
    with pytest.raises(UserError, match=r"first_plugin.py: edited or replaced"):
        train("run", "PLUGINS", other)


def test_a_finished_run_does_not_answer_for_another_value_of_a_plugins_key(train, tmp_path):
    plugin = tmp_path / "rate_plugin.py"
    plugin.write_text("def add_config(cfg): cfg.define('MY_RATE', 1, 'A rate.', may_change=True)")
    train("run", "PLUGINS", plugin)
    with pytest.raises(UserError, match=r"is finished.*\n  MY_RATE: 1 -> 2"):
        train("run", "PLUGINS", plugin, "MY_RATE", 2)
    train("run", "PLUGINS", plugin, "MY_RATE", 2, "SOLVER.MAX_EPOCHS", 4)


def test_validation_is_scored_again_under_other_settings(train):
    opts = [*EARLY_BEST, "TEST.MAX_BATCHES", 2]
    for size in 4, 3:
        results = RunFolder(train("run", *opts, "TEST.IMS_PER_BATCH", size)).results()
        assert [each["num_samples"] for each in results.values()] == [2 * size, 2 * size]


def test_eval_only_scores_the_datasets_of_a_trainers_own_builder(train, toy_cfg):
    class Trainer(DefaultTrainer):
        def build_eval_datasets(self, split):
            datasets = super().build_eval_datasets(split).items()
            return {f"my_{name}": torch.utils.data.Subset(own, range(5)) for name, own in datasets}

    results = RunFolder(train(trainer=Trainer)).results()
    assert results["my_toy_points_test"]["num_samples"] == 5
    assert Trainer.test(toy_cfg()) == results


def test_a_method_of_detectron2s_trainer_is_refused(toy_cfg):
    class Trainer(DefaultTrainer):
        def run_step(self): ...

    with pytest.raises(UserError, match=r"never calls Trainer.run_step"):
        Trainer(toy_cfg())


def test_a_folder_of_weights_with_foreign_results_is_no_run(tmp_path):
    (tmp_path / "results.json").write_text("{}")
    assert weights_path(tmp_path) == str(tmp_path)


def test_reports_do_not_go_into_a_folder_of_the_users(train, tmp_path):
    (tmp_path / "run" / "toy_points_test").mkdir(parents=True)
    with pytest.raises(UserError, match="toy_points_test was not written by a run"):
        train("run")


def test_a_run_that_ends_before_its_average_is_trained_reports_the_live_weights(train):
    stop = with_hook(after_step=lambda self: self.trainer.iter == 2 and self.trainer.stop_early())
    averaged = train("averaged", "EMA.WARMUP", "none", "EMA.DECAY", 0.9, trainer=stop)
    plain = train("plain", "EMA.ENABLED", False, trainer=stop)
    assert RunFolder(averaged).results() == RunFolder(plain).results()
    assert "ema" not in read_checkpoint(averaged)


def test_an_evaluation_that_failed_can_be_repeated(train, toy_cfg, monkeypatch):
    results = RunFolder(train()).results()
    monkeypatch.setenv("TOY_FAULT", "raise@eval")
    with pytest.raises(ZeroDivisionError):
        DefaultTrainer.test(toy_cfg())
    assert DefaultTrainer.test(toy_cfg()) == results


@pytest.mark.slow
@pytest.mark.parametrize("fsdp", [False, True])
def test_two_processes_save_what_a_hook_changed_after_training(job, tmp_path, fsdp):
    (tmp_path / "silencing.py").write_text(SILENCING)
    opts = [*EARLY_BEST, "PLUGINS", tmp_path / "silencing.py", "HOOKS", "Silencing"]
    for data in [], OTHER_TEST:
        job("run", *opts, *data, "DISTRIBUTED.FSDP", fsdp, procs=2).wait()
        assert not read_checkpoint(tmp_path / "run")["model"]["out.weight"].any()
        losses = [each["loss"] for each in RunFolder(tmp_path / "run").results().values()]
        assert losses == pytest.approx([math.log(3)] * 2)
    assert RunFolder(tmp_path / "run").results()["toy_points_test"]["num_samples"] == 31
