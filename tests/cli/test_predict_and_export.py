"""`toolkit predict`, `DefaultPredictor` and `toolkit export`, on one run with no data left."""

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import safetensors
import torch
from PIL import Image

from toolkit.cli import main
from toolkit.engine import load_task, write_embeddings
from toolkit.engine.inference.export import export_task
from toolkit.engine.inference.predictor import DefaultPredictor
from toolkit.modeling import MODEL_REGISTRY
from toolkit.tasks import ClassificationTask
from toolkit.utils import PredictionRequest, UserError
from toolkit.utils.errors import RunError

COLOURS = {"=red": (200, 40, 40), "blå": (40, 40, 200), "green": (40, 200, 40)}
MODEL = "{NAME: convnet, ARGS: {widths: [4, 8]}}"


def write_photos(folder, count):
    rng = np.random.default_rng(count)
    for name, colour in COLOURS.items():
        (folder / name).mkdir(parents=True)
        for index in range(count):
            pixels = rng.normal(colour, 60, (20 + index, 30, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{index}.png")


def train(folder, extra=""):
    write_photos(folder / "train", 8)
    write_photos(folder / "val", 2)
    (folder / "run.yaml").write_text(f"""
OUTPUT_DIR: {folder}/run
DATASETS: {{TRAIN: [{folder}/train], TEST: [{folder}/val]}}
DATALOADER: {{NUM_WORKERS: 0}}
INPUT: {{SIZE: [12, 16], CROP_FRACTION: 0.9}}
SOLVER: {{IMS_PER_BATCH: 8, MAX_ITER: 15, BASE_LR: 0.01, CHECKPOINT_PERIOD: 0}}
TEST: {{FLIP: true, EVAL_PERIOD: 0}}
EMA: {{ENABLED: true}}
TENSORBOARD: {{ENABLED: false}}
{extra}
""")
    assert main(["train", "--config-file", str(folder / "run.yaml")]) == 0
    shutil.rmtree(folder / "train")
    return str(folder / "run" / "model_final.pth")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("photos")


@pytest.fixture(scope="module")
def checkpoint(home):
    return train(home, f"MODEL: {MODEL}")


@pytest.fixture(scope="module")
def photos(home, checkpoint):
    return sorted((home / "val").glob("*/*.png"))


@pytest.fixture(scope="module")
def evaluated(home, checkpoint):
    """The probabilities that the run's own evaluation gave to `photos`."""
    return torch.from_numpy(np.load(home / "run" / "val" / "logits.npz")["logits"]).softmax(1)


def test_the_predictor_repeats_the_evaluation(checkpoint, photos, evaluated):
    predictions = DefaultPredictor(checkpoint, batch_size=4)(photos)
    torch.testing.assert_close(torch.stack([p.probabilities for p in predictions]), evaluated)
    assert [p.label for p in predictions] == [photo.parent.name for photo in photos]
    first = predictions[0]
    assert first.top(1) == [(first.label, first.probability)] and len(first.top(99)) == 3


def test_every_form_of_an_image_gives_the_same(checkpoint, photos, evaluated):
    predictor = DefaultPredictor(checkpoint)
    with Image.open(photos[0]) as picture:
        array = np.array(picture)
        tensor = torch.from_numpy(array).permute(2, 0, 1)
        for image in str(photos[0]), picture, array, tensor:
            torch.testing.assert_close(predictor(image).probabilities, evaluated[0])
    assert [p.label for p in predictor(torch.stack([tensor, tensor]) / 255)] == ["=red"] * 2


def test_predict_prints_names_and_probabilities(checkpoint, photos, evaluated, capsys):
    assert main(["predict", checkpoint, str(photos[2]), "--top", "1"]) == 0
    assert capsys.readouterr().out == f"{photos[2]}  blå {evaluated[2, 1]:.1%}\n"


def test_predict_writes_csv_and_names_unreadable_files(
    home, checkpoint, photos, evaluated, tmp_path, capsys
):
    (tmp_path / "cut.png").write_bytes(photos[0].read_bytes()[:60])
    inputs, table = [str(tmp_path / "cut.png"), str(home / "val")], tmp_path / "out.csv"
    flags = ["-o", str(table), "--top", "9", "--batch-size", "4"]
    assert main(["predict", checkpoint, *inputs, *flags]) == 2
    assert "cut.png" in capsys.readouterr().err
    rows = list(csv.DictReader(table.read_text(encoding="utf-8").splitlines()))
    assert [row["path"] for row in rows] == list(map(str, photos))
    assert [row["label"] for row in rows[::2]] == ["'=red", "blå", "green"]
    least = [float(row["probability_3"]) for row in rows]
    assert least == pytest.approx(evaluated.amin(1).tolist(), rel=1e-4)

    assert main(["predict", checkpoint, inputs[0], *flags]) == 2
    assert len(table.read_text(encoding="utf-8").splitlines()) == 7


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("predict {checkpoint} nowhere.jpg", "no file or folder nowhere.jpg"),
        ("predict {checkpoint} {empty}", "no images in"),
        ("predict {checkpoint} {photo} -o {photo}", "would replace"),
        ("predict {checkpoint} {photo} -o {empty}/a.png", "must be a .csv file"),
        ("predict {photo} {photo}", "0.png"),
        ("export {checkpoint}", "Give --format"),
        ("export {checkpoint} -o {checkpoint}", "must end in"),
        ("export {checkpoint} --format onnx -o {empty}/a.pt2", "must end in .onnx"),
        ("export nowhere.pth --format pt2", "no checkpoint file"),
    ],
)
def test_mistakes_exit_2(words, message, checkpoint, photos, tmp_path, capsys):
    names = {"checkpoint": checkpoint, "photo": photos[0], "empty": tmp_path}
    assert main([word.format(**names) for word in words.split()]) == 2
    assert message in capsys.readouterr().err


def test_safetensors_holds_the_averaged_weights(checkpoint, home):
    assert main(["export", checkpoint, "--format", "safetensors"]) == 0
    model = MODEL_REGISTRY.get("convnet")(3, image_size=(12, 16), widths=[4, 8])
    with safetensors.safe_open(home / "run" / "model_final.safetensors", "pt") as file:
        model.load_state_dict({name: file.get_tensor(name) for name in list(file.keys())})
        assert json.loads(file.metadata()["toolkit_info"])["classes"] == list(COLOURS)
    saved = torch.load(checkpoint, weights_only=True)
    assert torch.equal(model.head.weight, saved["ema"]["head.weight"])
    assert not torch.equal(model.head.weight, saved["model"]["head.weight"])


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
def test_exported_graphs_repeat_the_evaluation(suffix, checkpoint, photos, evaluated, tmp_path):
    path = tmp_path / f"model{suffix}"
    assert main(["export", checkpoint, "-o", str(path)]) == 0
    batch = torch.stack(list(map(load_task(checkpoint).preprocess, photos))).contiguous()
    if suffix == ".pt2":
        metadata = {"toolkit_info": ""}
        found = torch.export.load(path, extra_files=metadata).module()(batch)
    else:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        metadata = session.get_modelmeta().custom_metadata_map
        found = torch.from_numpy(session.run(["output"], {"input": batch.numpy()})[0])
    torch.testing.assert_close(found, evaluated)
    assert json.loads(metadata["toolkit_info"])["image_size"] == [12, 16]


def test_an_export_that_disagrees_is_not_written(checkpoint, tmp_path):
    task, calls = load_task(checkpoint), iter(range(100))
    # Tracing freezes the count. The error is in the logits of a saturated softmax.
    logits = torch.tensor([40.0, 0, 0])
    task.model.register_forward_hook(lambda _, x, y: y * 0 + logits * (1 + next(calls) / 100))
    with pytest.raises(RunError, match="disagrees"):
        export_task(task, tmp_path / "model.pt2")
    assert not list(tmp_path.iterdir())


def test_a_library_model_is_rebuilt_without_its_download(tmp_path, monkeypatch):
    import timm

    create, downloads = timm.create_model, []

    def create_without_network(name, pretrained, **arguments):
        downloads.append(pretrained)
        return create(name, False, **arguments)

    monkeypatch.setattr(timm, "create_model", create_without_network)
    path = train(tmp_path, "MODEL: {NAME: timm/test_resnet, ARGS: {frozen: true}}")
    predictor = DefaultPredictor(path)
    assert downloads == [True, False]
    assert predictor.task.info["std"] == [0.5] * 3  # the model's own, not the photos'
    logits = torch.from_numpy(np.load(tmp_path / "run" / "val" / "logits.npz")["logits"])
    found = predictor(tmp_path / "val" / "=red" / "0.png").probabilities
    torch.testing.assert_close(found, logits[0].softmax(0))


def test_a_task_that_does_not_classify_is_refused(checkpoint):
    with pytest.raises(UserError, match="supervised, does not give a class"):
        DefaultPredictor(checkpoint, overrides=["TASK.NAME", "supervised"])


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ("predict {run} {photo} -o", "notes.csv"),
        ("predict {run} {photo} --embeddings -o", "notes.npz"),
        ("export {run} -o", "notes.safetensors"),
        ("compare {run} --plot", "notes.png"),
        ("preview --config-file quickstart -o", "notes.png"),
    ],
)
def test_a_command_replaces_only_its_own_results(words, name, home, photos, tmp_path, capsys):
    target = tmp_path / name
    argv = [*words.format(run=home / "run", photo=photos[0]).split(), str(target)]
    assert main(argv) == main(argv) == 0
    target.write_text("mine")
    assert main(argv) == 2 and "--overwrite" in capsys.readouterr().err
    assert target.read_text() == "mine"
    assert main([*argv, "--overwrite"]) == 0 and target.read_bytes() != b"mine"
    assert main(argv) == 0


def test_embeddings_are_the_input_of_the_head(checkpoint, home, photos, tmp_path):
    argv = ["predict", checkpoint, str(home / "val"), "--embeddings", "--batch-size", "4", "-o"]
    assert main([*argv, str(tmp_path / "a.npz")]) == main([*argv, str(tmp_path / "a.csv")]) == 0
    task, arrays = load_task(checkpoint), np.load(tmp_path / "a.npz")
    task.model.head = torch.nn.Identity()
    expected = task.model(torch.stack(list(map(task.preprocess, photos)))).detach()
    assert list(arrays["paths"]) == list(map(str, photos))
    torch.testing.assert_close(torch.from_numpy(arrays["features"]), expected)
    _, *rows = csv.reader((tmp_path / "a.csv").read_text(encoding="utf-8").splitlines())
    assert np.float32([row[1:] for row in rows]) == pytest.approx(expected.numpy(), abs=1e-4)


def test_a_task_embeds_inputs_that_are_no_images(tmp_path):
    class Words(torch.nn.Module):
        def embed_inputs(self, request):
            for text in request.inputs:
                yield text, torch.tensor([len(text), text.count("a")])

    for name in "a.npz", "a.csv":
        write_embeddings(Words(), PredictionRequest(["banana", "kiwi"], str(tmp_path / name)))
    arrays = np.load(tmp_path / "a.npz")
    assert list(arrays["inputs"]) == ["banana", "kiwi"]
    assert arrays["features"].tolist() == [[6, 3], [4, 0]]
    header, *rows = csv.reader((tmp_path / "a.csv").read_text().splitlines())
    assert header == ["input", "feature_0", "feature_1"]
    assert [(text, *map(float, row)) for text, *row in rows] == [("banana", 6, 3), ("kiwi", 4, 0)]


def with_inference(checkpoint, inference):
    task = load_task(checkpoint)
    task.__class__ = type("Retrieval", (ClassificationTask,), {"inference": inference})
    return task


def test_embeddings_are_exported_without_a_softmax(checkpoint, tmp_path):
    task = with_inference(checkpoint, lambda self, batch: self.model(batch[0]).repeat(1, 2))
    export_task(task, tmp_path / "a.pt2")
    images = torch.randn(3, 3, 12, 16)
    found = torch.export.load(tmp_path / "a.pt2").module()(images)
    torch.testing.assert_close(found, task.model(images).repeat(1, 2))
    as_wide_as_logits = with_inference(checkpoint, lambda self, batch: self.model(batch[0]).tanh())
    with pytest.raises(UserError, match="Define predict"):
        export_task(as_wide_as_logits, tmp_path / "b.pt2")


@pytest.mark.parametrize("suffix", [".pt2", ".onnx", ".safetensors"])
def test_an_export_says_nothing_of_this_machine(suffix, checkpoint, home, tmp_path):
    task, path = load_task(checkpoint), tmp_path / f"model{suffix}"
    task.info |= {"base": {"at": [str(home / "base"), "https://me:secret@example.org/a/b?key=1"]}}
    task.info["classes"][0] = "/m/01g317"
    export_task(task, path)
    text = path.read_bytes().decode(errors="replace")
    private = [
        str(home),
        str(Path(torch.__file__).parent),
        str(Path(__file__).parents[2]),
        "secret",
    ]
    assert [each for each in private if each in text] == []
    assert re.search(r'base.?", .?"b.?"', text) and "/m/01g317" in text
