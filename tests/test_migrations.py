"""Runs that the last release stopped half-way, each with state that needs a migration."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from toolkit.checkpoint import migrations, read_checkpoint
from toolkit.cli.preflight import changes_on_resume
from toolkit.config import load_config
from toolkit.config.resolving import resolve_components
from toolkit.config.section import to_plain
from toolkit.engine import DefaultTrainer, Preempted, fit, load_task
from toolkit.utils import UserError

ROOT = Path(__file__).parents[1]
STORED = ROOT / "tests/fixtures/migrated"
CASES = sorted(path.parent.name for path in STORED.glob("*/expected.json"))
CHECKPOINT = "model_0000006.pth"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A copy of the runs. The plugin stays where it is, so that it is imported only once."""
    folder = shutil.copytree(STORED, tmp_path / "stored")
    for path in [folder / "base.yaml", *folder.glob("*/config.yaml")]:
        text = re.sub(r"[\w/]*plugin\.py", str(STORED / "plugin.py"), path.read_text())
        path.write_text(text.replace("/tmp/runs", str(folder)))
    monkeypatch.chdir(folder)
    return folder


def expected(case):
    return json.loads((STORED / case / "expected.json").read_text())


def resumed(folder, case, *overrides):
    cfg = load_config(folder / f"{case}.yaml", ["OUTPUT_DIR", folder / case, *overrides])
    return DefaultTrainer(cfg, resume=True)


def column(folder, name):
    return [json.loads(line)[name] for line in (folder / "metrics.json").read_text().splitlines()]


@pytest.mark.parametrize("case", CASES)
def test_a_stored_run_predicts_as_it_did_and_goes_on_to_its_end(stored, case):
    task = load_task(stored / case / CHECKPOINT, [str(STORED / "plugin.py")])
    inputs = torch.linspace(-1, 1, 10).view(2, 5).flip(0)
    if task.cfg.TASK.NAME == "classification":
        inputs = torch.linspace(-1, 1, 128).view(2, 1, 8, 8)
    outputs = task.model.cpu()(inputs)
    torch.testing.assert_close(outputs, torch.tensor(expected(case)["outputs"]))
    DefaultTrainer(load_config(stored / case / "config.yaml"), resume=True).train()
    final = read_checkpoint(stored / case / "model_final.pth")
    assert final["iteration"] + 1 == expected(case)["steps"]
    assert column(stored / case, "lr") == pytest.approx(expected(case)["rates"])
    assert "RULES" not in (stored / case / "config.yaml").read_text()


@pytest.mark.parametrize("case", ["decay", "torch_scheduler", "split_rows", "split_without_effect"])
def test_the_losses_follow_those_of_the_unbroken_run(stored, case):
    """Under `decay`, two vectors now get no decay, which moves them by 0.1% in five steps."""
    resumed(stored, case).train()
    tolerance = 5e-3 if case == "decay" else 1e-5
    assert column(stored / case, "loss") == pytest.approx(expected(case)["losses"], rel=tolerance)


@pytest.mark.parametrize(
    ("case", "order"),
    [
        # The decayed parameters came first, in the model's order.
        ("decay", "scale table.weight hidden.weight gates.0 out.weight hidden.bias norm.weight"),
        # Muon's matrices came first, and the table was one of them.
        ("muon", "table.weight hidden.weight out.weight scale hidden.bias norm.weight norm.bias"),
    ],
)
def test_each_parameter_keeps_its_own_optimizer_state(stored, case, order):
    raw = torch.load(stored / case / CHECKPOINT, weights_only=True)
    (saved,) = raw["trainer"]["optimizers"].values()
    trainer = resumed(stored, case)
    (optimizer,) = trainer.optimizers.values()
    for index, name in enumerate(order.split()):
        state = optimizer.state[trainer.model.get_parameter(name)]
        fresh = case == "muon" and name == "table.weight"
        torch.testing.assert_close(state, {} if fresh else saved["state"][index], rtol=0, atol=0)


def test_the_length_holds_at_every_later_resume_unless_the_user_changes_it(stored, monkeypatch):
    monkeypatch.setenv("STOP_AT", "8")
    with pytest.raises(Preempted):
        resumed(stored, "epoch_length").train()
    monkeypatch.delenv("STOP_AT")
    resumed(stored, "epoch_length").train()
    assert column(stored / "epoch_length", "iteration")[-1] == 11
    resumed(stored, "epoch_length", "SOLVER.MAX_EPOCHS", 5).train()
    assert column(stored / "epoch_length", "iteration")[-1] == 14


def test_the_best_weights_are_now_those_of_the_lowest_perplexity(stored):
    resumed(stored, "best_sign").train()
    lines = (stored / "best_sign/metrics.json").read_text().splitlines()
    scores = {
        row["iteration"]: value
        for row in map(json.loads, lines)
        for name, value in row.items()
        if name.endswith("/perplexity")
    }
    best = read_checkpoint(stored / "best_sign/model_best.pth")["iteration"]
    assert best == min(scores, key=scores.get)


@pytest.mark.parametrize("case", [case for case in CASES if case.startswith("split")])
def test_no_held_out_sample_crosses_over(stored, case):
    trainer = resumed(stored, case, "SOLVER.MAX_ITER", 40, "DATASETS.TEST", "[]")
    files = sorted((stored / "images").glob("*.png"))
    images = np.stack([np.ravel(Image.open(path)) for path in files])
    seen = {True: set(), False: set()}

    def note_rows(model, arguments):
        for sample in arguments[0].detach().float().cpu():
            if sample.ndim == 1:
                seen[model.training].add(int(sample[0]))
            else:
                likeness = np.corrcoef(sample.flatten(), images)[0, 1:]
                seen[model.training].update(np.flatnonzero(likeness > 0.99).tolist())

    trainer.model.register_forward_pre_hook(note_rows)
    trainer.train()
    size = 24 if trainer.cfg.TASK.NAME == "classification" else 48
    assert seen[False] == set(expected(case)["held_out"])
    assert seen[True] == set(range(size)) - seen[False]


@pytest.mark.parametrize("case", ["split_rows", "split_ignoring_groups", "muon", "stream"])
def test_an_upgraded_checkpoint_can_be_saved_and_resumed(stored, case):
    copy = shutil.copytree(stored / case, stored / "copy")
    torch.save(read_checkpoint(copy / CHECKPOINT), copy / CHECKPOINT)
    resumed(stored, case).train()
    resumed(stored, case, "OUTPUT_DIR", copy).train()
    assert column(copy, "loss") == column(stored / case, "loss")


def test_a_new_run_from_a_stored_config_gets_the_rules_of_today(stored):
    cfg = load_config(stored / "decay/config.yaml", ["OUTPUT_DIR", stored / "new"])
    trainer = DefaultTrainer(cfg)
    (optimizer,) = trainer.optimizers.values()
    decayed = [p for each in optimizer.param_groups if each["weight_decay"] for p in each["params"]]
    assert [parameter.ndim for parameter in decayed] == [2, 2, 2]


def test_only_the_migrations_name_a_version():
    naming = re.compile(r"\bRULES\b|\.rules\b(?! import)|[Ff]ormat[ _]\d|format_version.{0,3}[<>=]")
    sources = [*ROOT.glob("toolkit/**/*.py"), *ROOT.glob("projects/*/toolkit_*/**/*.py")]
    found = [path for path in sources if naming.search(path.read_text("utf-8"))]
    assert found == [ROOT / "toolkit/checkpoint/migrations.py"]


def test_a_video_run_of_the_first_rules_keeps_ddim():
    pytest.importorskip("diffusers")
    task = load_task(STORED / "video_first_rules.pth")
    assert task.diffusion.timesteps(4) == [751, 501, 251, 1]


def test_a_diffusion_run_goes_on_with_the_data_that_it_called_val(tmp_path):
    shutil.copy(STORED / "diffusion_val.pth", tmp_path / "model_0000001.pth")
    (tmp_path / "last_checkpoint").write_text("model_0000001.pth")
    sizes = {"channels": [4], "depths": [1], "mapping_width": 4, "self_attention": []}
    overrides = [f"MODEL.ARGS.{name}={value}" for name, value in sizes.items()]
    overrides += ["DATASETS.VAL_FRACTION=0.01", "DATASETS.TEST=[]", "SOLVER.MAX_ITER=4", "SEED=0"]
    overrides += ["TEST.BEST_METRIC=val/kid_pixels4", "DEMO.PERIOD=0", f"OUTPUT_DIR={tmp_path}"]
    results = DefaultTrainer(load_config("diffusion/smoke", overrides), resume=True).train()
    assert results["held_out"]["kid_pixels4"] == pytest.approx(0.3193, rel=1e-3)


def test_a_call_of_fit_goes_on_as_it_began(stored):
    """The expected weights are those with which the release ended the same call, unbroken."""
    inputs, model = torch.arange(20.0).view(10, 2).sin(), torch.nn.Linear(2, 1)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, inputs.sum(1)), 4)
    for _ in range(2):
        optimizer = torch.optim.Adam(model.parameters(), 0.3)
        fit(model, loader, optimizer=optimizer, epochs=3, output_dir="fit", resume=True)
        assert model.weight.tolist() == [pytest.approx([0.94771564, 1.28254628])]


@pytest.mark.parametrize("case", ["subsets", "generator"])
def test_a_call_of_fit_with_samplers_goes_on_as_it_began(stored, case):
    """The expected weights are those with which the release ended the same call, unbroken."""
    data = torch.utils.data
    inputs, model = torch.arange(80.0).view(40, 2).sin(), torch.nn.Linear(2, 1)
    dataset, generator = data.TensorDataset(inputs, inputs.sum(1)), torch.Generator().manual_seed(1)
    train = data.WeightedRandomSampler(torch.arange(40.0) + 1, 22, generator=generator)
    val, weights = None, [0.33433056, 0.72169924]
    if case == "subsets":
        train, weights = data.SubsetRandomSampler(range(22)), [0.34492612, 0.73890853]
        val = data.DataLoader(dataset, 4, sampler=data.SubsetRandomSampler(range(22, 40)))
    given = {"epochs": 3, "lr": 0.05, "output_dir": f"fit_{case}", "resume": True}
    given["overrides"] = {"SEED": 1}
    result = fit(model, data.DataLoader(dataset, 4, sampler=train), val=val, **given)
    assert model.weight.tolist() == [pytest.approx(weights)]
    assert not val or result["val"]["num_samples"] == 18


def test_a_best_metric_that_names_a_reader_no_longer_does(tmp_path):
    state = torch.load(STORED / "best_sign" / CHECKPOINT, weights_only=True)
    state["config"]["TEST"]["BEST_METRIC"] = "stored_rows/perplexity"
    torch.save(state, tmp_path / "edited.pth")
    assert read_checkpoint(tmp_path / "edited.pth")["config"]["TEST"]["BEST_METRIC"] == "perplexity"


def test_a_stored_run_takes_a_setting_that_a_new_run_would_be_asked_for(stored):
    """The toolkit now asks which of two columns is the label. The run learned the first."""
    case, key = "split_ignoring_groups", "DATASETS.TRAIN.0.ARGS.label"
    header, *rows = (stored / "images.csv").read_text().splitlines()
    rows = [f"{row},{'xy'[number // 3 % 2]}" for number, row in enumerate(rows)]
    (stored / "images.csv").write_text("\n".join([f"{header},category", *rows]))
    with pytest.raises(UserError, match=re.escape(key)):
        resumed(stored, case)
    with pytest.raises(UserError):
        resumed(stored, case, key, "category")
    resumed(stored, case, key, "label").train()
    assert column(stored / case, "iteration")[-1] == 11
    with pytest.raises(UserError, match="cannot change"):
        resumed(stored, case, key, "label", "DATASETS.SKIP_UNREADABLE", True)


@pytest.mark.parametrize(
    ("argument", "earlier", "other"),
    [("exif", "upright", "stored"), ("kpt_shape", [], [17, 3]), ("scaled", False, True)],
)
def test_only_the_earlier_choice_is_taken_where_no_check_would_notice(argument, earlier, other):
    state = read_checkpoint(STORED / "decay" / CHECKPOINT)
    key = f"DATASETS.TRAIN.0.ARGS.{argument}"
    assert migrations.is_late_answer(state, key, earlier)
    assert not migrations.is_late_answer(state, key, other)


def test_a_stored_regression_takes_only_the_column_that_it_learned():
    state = read_checkpoint(STORED / "decay" / CHECKPOINT)
    state["info"].update(targets=["price"], target_mean=[5.0])
    assert migrations.is_late_answer(state, "DATASETS.TRAIN.0.ARGS.label", "price")
    assert not migrations.is_late_answer(state, "DATASETS.TRAIN.0.ARGS.label", "area")


def test_a_stored_detector_keeps_its_two_limits():
    cfg = load_config("detection/smoke", ["INPUT.SIZE", [64, 32, 40]])
    state = {"format_version": 2, "config": to_plain(cfg), "info": {}}
    migrations.upgrade(state)
    assert migrations.with_replaced_settings(cfg, state["info"]).INPUT.SIZE == (32, 40)


def test_a_sweep_or_a_job_accepts_the_config_of_an_upgraded_run(stored):
    case = "split_without_effect"
    resumed(stored, case).train()
    cfg = load_config(f"{case}.yaml", ["OUTPUT_DIR", stored / case])
    assert changes_on_resume(resolve_components(cfg)) == {}
