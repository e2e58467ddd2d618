"""Every task, crossed with every feature that data can have."""

import unicodedata

import pytest
import torch
from torch import nn
from torch.utils.data import Dataset

from toolkit.config import load_config
from toolkit.data import DATASET_REGISTRY
from toolkit.engine import DefaultTrainer
from toolkit.modeling import MODEL_REGISTRY
from toolkit.tasks import TASK_REGISTRY, Task

CLASSES = ["café", "tea", "milk"]
REORDERED = ["milk", unicodedata.normalize("NFD", "café"), "tea"]


class Samples(Dataset):
    """Sample n has n as its first pixel, the class `CLASSES[n % 3]` and the group `n // 4 % 6`."""

    def __init__(self, kind, numbers, reordered):
        self.kind, self.numbers = kind, numbers
        self.order = [1, 2, 0] if reordered else [0, 1, 2]
        if kind not in ("numbers", "sets", "clip"):
            self.classes = REORDERED if reordered else CLASSES

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        number = self.numbers[index]
        generator = torch.Generator().manual_seed(number)
        image = torch.randint(256, (3, 16, 16), generator=generator, dtype=torch.uint8)
        image[0, 0, 0], label = number, self.order[number % 3]
        return {
            "class": (image, label),
            "floats": (image.float(), label),
            "numbers": (image, torch.tensor([number / 7])),
            "sets": (image, torch.eye(3)[number % 3]),
            "mask": (image, torch.full((16, 16), label)),
            "boxes": (image, {"boxes": torch.tensor([[2.0, 2, 12, 12]]), "labels": [label]}),
            "clip": (image.expand(3, -1, -1, -1), "a caption"),
        }[self.kind]


class Rows(list):
    """A list of records that can have attributes."""


@DATASET_REGISTRY.register()
def crossed(
    kind: str,
    start: int = 0,
    count: int = 24,
    copies: int = 1,
    grouped: bool = False,
    is_sequence: bool = False,
    reordered: bool = False,
):
    numbers = list(range(start, start + count)) * copies
    if kind == "text":
        classes = [REORDERED[1], *CLASSES[1:]] if reordered else CLASSES
        rows = [{"text": chr(33 + n) * 3, "label": classes[n % 3]} for n in numbers]
        dataset = Rows(rows[::-1] if reordered else rows)
    else:
        dataset = Samples(kind, numbers, reordered)
    dataset.is_sequence = is_sequence
    dataset.groups = [f"patient {n // 4 % 6}" for n in numbers] if grouped else None
    return dataset


@MODEL_REGISTRY.register()
def crossed_linear(num_classes: int):
    return nn.Sequential(nn.Flatten(), nn.BatchNorm1d(768), nn.Linear(768, num_classes))


@MODEL_REGISTRY.register(name="crossed_words")
class Words(nn.Embedding):
    def __init__(self, num_classes: int):
        super().__init__(300, num_classes)

    def forward(self, input_ids, attention_mask):
        return super().forward(input_ids[:, 0])


@TASK_REGISTRY.register(name="crossed_plain")
class Plain(Task):
    def __init__(self, cfg, info):
        super().__init__(cfg, info)
        self.model = crossed_linear(info["num_classes"])

    def loss(self, batch):
        return nn.functional.cross_entropy(self.inference(batch), batch[1])

    def inference(self, batch):
        return self.model(batch[0])

    def default_evaluators(self):
        return ["classification"]


SMALL = ["MODEL", "crossed_linear", "INPUT.AUGMENTATIONS", "[]", "LOSS", "cross_entropy"]
TEXT = ["MODEL", "crossed_words", "TEXT.TOKENIZER", "bytes", "TEXT.MAX_LENGTH", 8]
KNN = ["KNN.K", [4], "KNN.TEMPERATURE", [0.1], "KNN.MIX", [0.5]]
TASKS = {
    "classification": ("class", "quickstart", SMALL),
    "regression": ("numbers", "quickstart", [*SMALL, "TASK", "regression"]),
    "multilabel": ("sets", "quickstart", [*SMALL, "TASK", "multilabel"]),
    "supervised": ("floats", "quickstart", [*SMALL, "TASK", "supervised"]),
    "plain": ("floats", "quickstart", [*SMALL, "TASK", "crossed_plain"]),
    "segmentation": ("mask", "segmentation/smoke", []),
    "detection": ("boxes", "detection/smoke", ["DATALOADER.SAMPLER", "shuffle"]),
    "knn": ("class", "knn/smoke", [*KNN, "KNN.PER_CLASS", 0, "DATASETS.VAL_FRACTION", 0]),
    "self_supervised": ("class", "self_supervised/smoke", []),
    "diffusion": ("class", "diffusion/smoke", ["SAMPLING.EVAL_COUNT", 4, "DEMO.PERIOD", 0]),
    "video": ("clip", "video/smoke", ["VIDEO.SAMPLE.PERIOD", 0]),
    "text_classification": ("text", "language/classify", TEXT),
}
# Several tables of texts are one sequence, and vectors and clips have no classes.
ORDERED = [task for task in TASKS if TASKS[task][0] != "text"]
LABELLED = [task for task in TASKS if TASKS[task][0] not in ("numbers", "sets", "clip")]


@pytest.fixture
def build(task, tmp_path):
    kind, recipe, settings = TASKS[task]

    def entries(arguments):
        return [{"NAME": "crossed", "ARGS": {"kind": kind, **each}} for each in arguments]

    def make(train, *opts, test=(), resume=False):
        words = ["DATASETS.TRAIN", entries(train), "DATASETS.TEST", entries(test)]
        words += ["SOLVER.IMS_PER_BATCH", 4, "SOLVER.MAX_ITER", 1, "DATALOADER.NUM_WORKERS", 0]
        words += ["SOLVER.WARMUP", 0, "TEST.MAX_BATCHES", 0, "TENSORBOARD.ENABLED", False]
        words += ["MODEL.CPU_KERNELS", False, "OUTPUT_DIR", tmp_path / "-".join(map(str, opts))]
        return DefaultTrainer(load_config(recipe, [*settings, *words, *opts]), resume=resume)

    return make


def number_of(item):
    if isinstance(item, dict) and "input_ids" in item:
        return int(item["input_ids"][-1]) - 33
    return int((item["pixels"] if isinstance(item, dict) else item[0]).flatten()[0])


def label_of(item):
    target = item["labels"] if isinstance(item, dict) else item[1]
    return int(torch.as_tensor(target["labels"] if isinstance(target, dict) else target).max())


def items(dataset):
    return [dataset[index] for index in range(len(dataset))]


def sides(trainer):
    parts = trainer.train_dataset, trainer.task.splits.held_out
    return [[number_of(item) for item in items(part)] for part in parts]


@pytest.mark.parametrize("task", TASKS)
def test_a_group_stays_whole_across_two_training_sets(build):
    parts = [{"grouped": True}, {"grouped": True, "start": 24}]
    trained, held = sides(build(parts, "DATASETS.VAL_FRACTION", 0.33))
    assert sorted(trained + held) == list(range(48)) and len(held) in (8, 16)
    assert {n // 4 % 6 for n in trained}.isdisjoint(n // 4 % 6 for n in held)


@pytest.mark.parametrize("task", ORDERED)
def test_each_sequence_holds_out_its_end(build):
    parts = [{"is_sequence": True}, {"is_sequence": True, "start": 24, "count": 12}]
    _, held = sides(build(parts, "DATASETS.VAL_FRACTION", 0.25))
    assert held == [*range(18, 24), *range(33, 36)]


@pytest.mark.parametrize("task", ["text_classification"])
def test_a_sequence_of_texts_holds_out_its_end(build):
    _, held = sides(build([{"is_sequence": True}], "DATASETS.VAL_FRACTION", 0.25))
    assert held == [*range(18, 24)]


@pytest.mark.parametrize("task", TASKS)
def test_folds_partition_repeated_samples_of_two_training_sets(build):
    parts = [{"copies": 3}, {"count": 12}]
    folds = [sides(build(parts, "DATASETS.FOLDS", 2, "DATASETS.FOLD", fold)) for fold in range(2)]
    (trained, held), other = folds
    assert other == [held, trained] and set(trained).isdisjoint(held)
    assert sorted(trained + held) == sorted([*range(24)] * 3 + [*range(12)])
    assert abs(len(trained) - len(held)) <= 4


@pytest.mark.parametrize("task", LABELLED)
def test_classes_are_matched_by_name(build):
    other = {"start": 24, "count": 12, "reordered": True}
    trainer = build([{}, other], "DATASETS.VAL_FRACTION", 0.25, test=[other | {"start": 36}])
    classes = trainer.task.info["classes"]
    assert sorted(classes) == sorted(CLASSES)
    (test,) = trainer.build_eval_datasets("TEST").values()
    for dataset in trainer.train_dataset, trainer.task.splits.held_out, test:
        for item in items(dataset):
            assert classes[label_of(item)] == CLASSES[number_of(item) % 3]


@pytest.mark.parametrize("task", TASKS)
def test_the_results_count_what_was_trained_on(build):
    test = [{"start": 20, "count": 12}, {"start": 24, "count": 8}]
    trainer = build([{}], "SEED", 0, test=test)
    results = trainer.train()
    assert list(results) == ["crossed", "crossed_2", "crossed/unseen"]
    assert results["crossed"]["num_trained_on"] == 4
    unseen = results["crossed/unseen"]
    assert unseen and unseen == pytest.approx({name: results["crossed_2"][name] for name in unseen})
    assert not {"num_compared", "num_train_compared"} & results["crossed"].keys()
    assert DefaultTrainer.test(trainer.cfg)["crossed"]["num_trained_on"] == 4
