"""All of a config's mistakes come at once, and each hint is true."""

import inspect
import re

import pytest
from torchvision.models.detection import FasterRCNN, RetinaNet

from toolkit.cli import main
from toolkit.config import get_cfg, load_config
from toolkit.config.hints import foreign_keys
from toolkit.config.resolving import resolve_components
from toolkit.modeling import MODEL_REGISTRY
from toolkit.utils import UserError, require
from toolkit.utils.arguments import USUAL_NAMES

DETECTRON2 = """
VERSION: 2
MODEL:
  META_ARCHITECTURE: "GeneralizedRCNN"
  RESNETS: {DEPTH: 101, STRIDE_IN_1X1: false}
  RPN:
    POST_NMS_TOPK_TEST: 500
  ROI_HEADS: {NUM_CLASSES: 3, NAME: "StandardROIHeads"}
  SWIN: {WINDOW: 7}
DATASETS:
  TRAIN: ("birds",)
SOLVER:
  STEPS: (600, 800)
  BASE_LR: fast
INPUT:
  MIN_SIZE_TRAIN: (640, 672)
"""


@pytest.fixture
def load(tmp_path):
    def run(text, *opts):
        (tmp_path / "main.yaml").write_text(text)
        return load_config(tmp_path / "main.yaml", opts)

    return run


def refusal(function, *args):
    with pytest.raises(UserError) as caught:
        function(*args)
    return str(caught.value)


def test_every_mistake_of_the_files_and_overrides_has_its_line(load, tmp_path):
    (tmp_path / "base.yaml").write_text("SEDE: 1")
    message = refusal(load, f"_BASE_: base.yaml{DETECTRON2}", "EMA.DECAY", "2", "SOLVER.LR", "1")
    expected = {
        "SEDE": "Did you mean SEED",
        "VERSION": "no equivalent",
        "MODEL.META_ARCHITECTURE": "MODEL.NAME",
        "MODEL.RESNETS.DEPTH": "MODEL.ARGS.backbone",
        "MODEL.RESNETS.STRIDE_IN_1X1": "no equivalent",
        "MODEL.RPN.POST_NMS_TOPK_TEST": "options.rpn_post_nms_top_n_test",
        "MODEL.ROI_HEADS.NUM_CLASSES": "read from the data",
        "MODEL.ROI_HEADS.NAME": "no equivalent",
        "MODEL.SWIN": "If it is an argument",
        "SOLVER.STEPS": "milestones",
        "SOLVER.BASE_LR is": "expected a number",
        "INPUT.MIN_SIZE_TRAIN": "RandomShortestSize",
        "EMA.DECAY": "at most 1",
        "SOLVER.LR": "SOLVER.BASE_LR",
    }
    lines = message.splitlines()
    assert len(lines) == len(expected) + 1  # and the name of main.yaml
    for key, hint in expected.items():
        assert any(key in line and hint in line for line in lines), key
    assert not re.search(r"ARGS\.[A-Z]", message)


def test_a_mistyped_section_is_one_mistake(load):
    assert refusal(load, "SOLVR: {BASE_LR: 1, MAX_ITER: 2}").endswith("Did you mean SOLVER?")


def test_every_mistake_in_components_has_its_line(load):
    cfg = load("MODEL: {ARGS: {dept: 8, stem: huge}}\nSOLVER: {SCHEDULER: {ARGS: {mni: 0}}}")
    first, second, third = refusal(resolve_components, cfg).splitlines()
    assert "'dept'" in first and "'huge'" in second and "'mni'" in third


def test_the_hints_name_only_what_exists():
    cfg = load_config("detection/coco")
    models = [MODEL_REGISTRY.get(f"{kind}_rcnn") for kind in ("faster", "mask", "keypoint")]
    models += [FasterRCNN, RetinaNet]
    arguments = {name for model in models for name in inspect.signature(model).parameters}
    for hint in [*foreign_keys().values(), *USUAL_NAMES.values()]:
        for path in re.findall(r"\b[A-Z]+(?:\.[A-Z_]+)+", hint):
            node = cfg
            for part in path.split("."):
                node = node[part]
        for name in re.findall(r"(?:MODEL.ARGS.(?:options.)?|thresh and )(\w+)", hint):
            assert name in arguments, hint
    assert not any(
        path.partition(".")[2] in get_cfg().get(path.partition(".")[0], ())
        for path in foreign_keys()
    )


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("DATASETS.TRAIN", '("birds",)'),
        ("DATASETS.TRAIN", "('birds (2)', \"cats\")"),
        ("DATASETS.TEST", "()"),
        ("INPUT.MEAN", "(0.5, 0.25)"),
        ("MODEL.ARGS.weights", "((1, 2), (3, 4.5))"),
    ],
)
def test_a_tuple_is_a_list_in_a_file_as_on_the_command_line(load, key, text):
    lines = [f"{'  ' * depth}{part}:" for depth, part in enumerate(key.split("."))]
    expected = load("", key, repr(list(eval(text))).replace("(1, 2), (3, 4.5)", "[1, 2], [3, 4.5]"))
    assert load("\n".join(lines) + f" {text}") == load("", key, text) == expected


def test_text_in_parentheses_stays_text(load):
    cfg = load("WANDB:\n  GROUP: (a, b)\nMODEL:\n  ARGS:\n    a: (x|y)\n    b: '(1, 2)'")
    assert (cfg.WANDB.GROUP, cfg.MODEL.ARGS) == ("(a, b)", {"a": "(x|y)", "b": "(1, 2)"})
    assert load(cfg.dump()) == cfg
    assert "write a list in [ ]" in refusal(load, "INPUT: {MEAN: (0.5, 0.25)}")


@pytest.mark.parametrize(
    ("key", "ours"),
    [
        ("SOLVER.LR", "SOLVER.BASE_LR"),
        ("learning_rate", "SOLVER.BASE_LR"),
        ("SOLVER.EPOCHS", "SOLVER.MAX_EPOCHS"),
        ("TRAIN.BATCH_SIZE", "SOLVER.IMS_PER_BATCH"),
        ("DATALOADER.BATCH_SIZE", "SOLVER.IMS_PER_BATCH"),
        ("TEST.BATCH_SIZE", "TEST.IMS_PER_BATCH"),
    ],
)
def test_the_usual_name_of_a_setting_leads_to_ours(load, key, ours):
    assert ours in refusal(load, "", key, "1")


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        ("--epochs 3", "write SOLVER.MAX_EPOCHS VALUE"),
        ("--batch-size=3", "write SOLVER.IMS_PER_BATCH VALUE"),
        ("--SOLVER.BASE_LR 3", "write SOLVER.BASE_LR VALUE"),
        ("--resme", "did you mean --resume?"),
        ("--dropout 0.1", "write it as KEY VALUE"),
    ],
)
def test_an_unknown_flag_leads_to_its_spelling(words, hint, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train", "--config-file", "quickstart", *words.split()])
    assert hint in capsys.readouterr().err


def test_a_librarys_model_is_offered_only_if_the_library_has_it(load):
    message = refusal(resolve_components, load("MODEL: resnet18"))
    assert "torchvision/resnet18" in message and "resnet with MODEL.ARGS.depth 18" in message
    assert "torchvision/resnet50" in refusal(resolve_components, load("MODEL: ResNet-50"))
    message = refusal(resolve_components, load("MODEL: resnet20"))
    assert message.endswith("Write resnet with MODEL.ARGS.depth 20.")


def test_a_missing_extra_can_be_installed_without_a_clone():
    assert refusal(require, "absent_package", "plots").endswith("install 'train-toolkit[plots]'")


def test_a_runs_folder_stands_for_its_config(tmp_path):
    (tmp_path / "config.yaml").write_text("SEED: 7")
    assert load_config(tmp_path).SEED == 7
