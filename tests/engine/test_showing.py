"""What a run shows of itself: on the terminal, in `curves.png`, TensorBoard and MLflow."""

import re
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from toolkit.cli import main
from toolkit.config import Timeline
from toolkit.engine.writers.terminal import TerminalWriter
from toolkit.evaluation import ClassificationEvaluator
from toolkit.runs import RunFolder, read_rows
from toolkit.tasks import Task
from toolkit.testing.compare import run_difference
from toolkit.utils import pictures

VALIDATED = ["DATASETS.VAL", "{NAME: toy_points_test, ARGS: {seed: 2}}"]
VALIDATED += ["TEST.BEST_METRIC", "loss"]


def test_the_terminal_has_sizes_epochs_time_and_memory(train, capsys):
    losses = [row["loss"] for row in read_rows(train("run", "LOG_PERIOD", 1))]
    output = capsys.readouterr().out
    assert "Data: training 50, toy_points_test 23\n" in output
    for epoch in range(3):
        mean = sum(losses[4 * epoch : 4 * epoch + 4]) / 4
        assert f"epoch {epoch + 1}/3: training loss {mean:.4f}\n" in output
    assert re.search(r"Took \d:\d\d:\d\d\. Peak memory: \d+\.\d\d GiB", output)


def test_a_slow_rate_is_not_rounded_to_nothing(caplog):
    writer, task = TerminalWriter(live=False), SimpleNamespace(sample_noun="clips")
    writer.open(SimpleNamespace(max_iter=9, timeline=Timeline(9), task=task), 0)
    with caplog.at_level("INFO"):
        writer.write_row({"iteration": 1, "time/eta": 5, "time/images_per_s": 0.0371})
    assert "0.037 clips/s" in caplog.text


@pytest.mark.parametrize("fault", ["", "SIGTERM@5"])
def test_a_run_draws_its_training_and_validation_curves(train, fault):
    with Image.open(train(fault=fault) / "curves.png") as picture:
        halves = [picture.crop((x, 0, x + 960, 560)).getcolors(1 << 24) for x in (0, 960)]
    loss, accuracy = ({colour for _, colour in half} for half in halves)
    training, scored = (31, 119, 180), (255, 127, 14)
    assert {training, scored} <= loss and scored in accuracy and training not in accuracy


def test_tensorboard_groups_its_tags_and_leaves_out_counts(train):
    folder = train("run", "TENSORBOARD.ENABLED", True)
    assert "toy_points_test/num_samples" in read_rows(folder)[-1]
    for where, group in (folder, "result"), (folder / "running", "time"):
        tags = EventAccumulator(str(where)).Reload().Tags()["scalars"]
        assert {tag.partition("/")[0] for tag in tags} == {"train", "toy_points_test", group}
        assert not [tag for tag in tags if "num_samples" in tag]


def test_stopping_at_a_point_scores_it_and_leaves_no_trace(train, toy_file, tmp_path):
    keys = [*VALIDATED, "TEST.EVAL_PERIOD", "6"]
    words = ["train", "--config-file", str(toy_file), "--resume", *keys]
    for length in "25%", "3", "2", "6":
        assert main([*words, "--stop-at", length, "OUTPUT_DIR", str(tmp_path / "run")]) == 0
    folder = RunFolder(tmp_path / "run")
    assert (folder.status()["state"], folder.status()["steps_saved"]) == ("stopped", 6)
    whole = train("whole", *keys)
    assert run_difference(whole, train("run", *keys)) is None
    early = train("early", *VALIDATED, "TEST.EVAL_PERIOD", 3)
    at_3, at_6 = (
        -rows["toy_points_test/loss"] for rows in (read_rows(early)[0], read_rows(whole)[1])
    )
    expected = {"25%": {"score": at_3}, "3": {"score": at_3}, "2": {}, "6": {"score": at_6}}
    assert folder.stops() == expected


def test_a_finished_wsd_run_can_become_the_longer_run(train, capsys):
    short = train("short", "SOLVER.SCHEDULER", "wsd")
    longer = ["SOLVER.SCHEDULER", "wsd", "SOLVER.MAX_EPOCHS", 5]
    branch = train("branch", *longer, resume_from=str(short / "model_stable.pth"))
    states = [torch.load(each / "model_final.pth") for each in (branch, train("long", *longer))]
    torch.testing.assert_close(states[0]["model"], states[1]["model"], rtol=0, atol=0)
    assert "after 9 steps" in (branch / "log.txt").read_text()
    assert "warning" not in capsys.readouterr().out
    train("short", *longer)
    assert "warning: The rate had begun to decay" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("reader", "arguments", "name"),
    [
        ("voc_folder", {"root": "/data/BCCD", "split": "test"}, "BCCD_test"),
        ("coco_json", {"annotations": "/data/valid/_annotations.coco.json"}, "valid"),
        ("coco_json", {"annotations": "/data/night.json", "images": "/data/all"}, "night"),
        ("huggingface", {"path": "me/pets", "split": "test[:10%]"}, "pets_test_10"),
        ("toy_points_test", {"size": 5}, "toy_points_test"),
    ],
)
def test_results_are_named_after_the_data(toy_cfg, monkeypatch, reader, arguments, name):
    entry = {"NAME": reader, "ARGS": arguments}
    task = Task(toy_cfg("run", "PLUGINS", "detection", "DATASETS.TEST", [entry]), {})
    monkeypatch.setattr(task, "build_eval_dataset", lambda spec, key: [])
    assert list(task.build_eval_datasets("TEST")) == [name]


def test_pictures_of_mistakes_give_file_names(tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr(pictures, "draw_text", lambda sheet, place, text, *rest: drawn.append(text))
    paths = ["/photos/cat/right.jpg", "/photos/cat/IMG_20240105_wrong.jpg"]
    evaluator = ClassificationEvaluator(2, classes=["cat", "dog"], output_dir=tmp_path, paths=paths)
    evaluator.reset()
    evaluator.process((torch.rand(2, 3, 8, 8), torch.tensor([0, 0])), torch.eye(2))
    evaluator.evaluate()
    assert "".join(drawn).endswith("label: catIMG_20240105_wrong.jpg")


@pytest.mark.slow
def test_mlflow_gets_one_run_across_a_resume(train, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.chdir(tmp_path)
    mlflow = pytest.importorskip("mlflow")
    keys = ["MLFLOW.ENABLED", True, "MLFLOW.EXPERIMENT", "toys", "LOG_PERIOD", 1]
    keys += ["WANDB.GROUP", "https://me:hunter22@host/a"]
    with pytest.raises(ZeroDivisionError):
        train("run", *keys, fault="raise@6")
    folder = train("run", *keys, "CHECKPOINT.KEEP_LAST", 1)
    client = mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("toys").experiment_id])
    history = sorted((m.step, m.value) for m in client.get_metric_history(run.info.run_id, "loss"))
    assert history == [(row["iteration"] + 1, row["loss"]) for row in read_rows(folder)]
    accuracy = RunFolder(folder).results()["toy_points_test"]["accuracy"]
    assert run.data.metrics["result/toy_points_test/accuracy"] == accuracy
    assert (run.info.status, run.data.params["SOLVER.BASE_LR"]) == ("FINISHED", "0.02")
    assert (
        "hunter22" not in str(run.data.params)
        and "failed in" not in (folder / "log.txt").read_text()
    )
