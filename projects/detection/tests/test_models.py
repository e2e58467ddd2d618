import pytest
import torch
import transformers
from torchvision.models.detection.fcos import FCOSHead

from toolkit.config import CfgNode, load_config
from toolkit.engine import DefaultTrainer, load_task
from toolkit.modeling import skip_pretrained_weights
from toolkit.utils import UserError
from toolkit_detection import DetectionTask, Pyramid
from toolkit_detection.models.heads import ClassLayer, for_classes

TINY = {"NAME": "convnet", "ARGS": {"widths": [8, 8, 8], "pool_after": [1, 2, 3]}}
SMALL = {"backbone": TINY, "strides": [8, 16], "channels": 32}
DETECTORS = {
    "fcos": SMALL | {"head_depth": 1},
    "retinanet": SMALL | {"anchor_scales": [2]},
    "faster_rcnn": SMALL
    | {"anchor_scales": [2], "head_width": 16, "options": {"box_batch_size_per_image": 16}},
}
SHORT = ["SOLVER.MAX_ITER", 2, "SOLVER.IMS_PER_BATCH", 2, "TEST.MAX_BATCHES", 1]


def build(config, name, arguments, classes=("disc", "block"), *overrides):
    torch.manual_seed(0)
    cfg = config("MODEL.NAME", "resnet", "MODEL", {"NAME": name, "ARGS": arguments}, *overrides)
    info = {"classes": list(classes), "num_classes": len(classes), "shorter_side": 64}
    return DetectionTask(cfg, info)


def batch():
    generator = torch.Generator().manual_seed(0)
    sizes = (64, 96), (64, 64), (96, 64)
    images = [torch.randint(256, (3, *size), generator=generator).byte() for size in sizes]
    corners = torch.tensor([[4.0, 6, 30, 40], [20, 22, 60, 50], [33, 3, 57, 21]])
    targets = [
        {"boxes": corners[:n], "labels": torch.tensor([0, 1, 1])[:n], "padded_size": (96, 96)}
        for n in (3, 0, 1)
    ]
    return images, targets


def assert_the_loss_splits(task):
    """Each term of the whole batch is the mean of its parts' terms, weighted by their counts."""
    for module in task.train().modules():
        module.training &= not isinstance(module, torch.nn.BatchNorm2d)
    (phase,), (images, targets) = task.phases(), batch()
    parts = [([image], [target]) for image, target in zip(images, targets, strict=True)]
    counts = [phase.count(part) if phase.count else 1 for part in parts]
    losses = [task.loss(part) for part in parts]
    for name, whole in task.loss((images, targets)).items():
        weights = [count[name] if isinstance(count, dict) else count for count in counts]
        mean = sum(w * loss[name] for w, loss in zip(weights, losses, strict=True)) / sum(weights)
        assert whole.item() == pytest.approx(mean.item(), rel=1e-4)


@pytest.mark.parametrize(
    ("name", "arguments", "modules"),
    [
        ("resnet", {"depth": 8, "width": 4}, None),
        ("vgg", {"widths": [4, 4, 4, 4, 4]}, None),
        ("densenet", {"depth": 10}, None),
        ("torchvision/resnet18", {"pretrained": False}, ["layer2", "layer3"]),
        ("timm/test_resnet", {"pretrained": False}, None),
        ("timm/test_vit", {"pretrained": False}, None),
    ],
)
def test_any_backbone_gives_maps_of_the_wanted_strides(config, caplog, name, arguments, modules):
    pyramid = Pyramid(config(), CfgNode({"NAME": name, "ARGS": arguments}), [8, 16], 8)
    maps = list(pyramid(torch.rand(2, 3, 48, 80)).values())
    assert [each.shape for each in maps] == [(2, 8, 6, 10), (2, 8, 3, 5)] and not caplog.text
    sum(each.sum() for each in maps).backward()
    assert all((p.grad is not None) == p.requires_grad for p in pyramid.parameters())
    assert any(p.requires_grad for p in pyramid.body.parameters())
    assert modules in (None, pyramid.read_maps.sources)


def test_a_pretrained_backbone_keeps_its_batch_norm(config):
    with skip_pretrained_weights():
        task = build(config, "fcos", SMALL | {"backbone": "timm/test_resnet.r160_in1k"}).train()
    norms = [m for m in task.modules() if isinstance(m, torch.nn.BatchNorm2d)]
    assert norms and not any(norm.training for norm in norms)
    assert task.model.transform.mean.flatten().tolist() == [0.5] * 3  # not ImageNet's


@pytest.mark.parametrize("name", ["fcos", "retinanet"])
def test_a_dense_detectors_loss_is_the_same_in_parts(config, name):
    assert_the_loss_splits(build(config, name, DETECTORS[name]))


def test_fcos_has_torchvisions_loss_when_each_box_matches_nine_points(config):
    task = build(config, "fcos", DETECTORS["fcos"]).train()
    target = {"boxes": torch.tensor([[9.0, 9, 49, 49]]), "labels": torch.tensor([1])}
    ours = task.loss((batch()[0][:1], [target]))
    task.model.head.__class__ = FCOSHead
    torch.testing.assert_close(ours, task.loss((batch()[0][:1], [target])))


@pytest.mark.parametrize("name", DETECTORS)
def test_boxes_keep_their_precision_under_amp(config, name):
    task = build(config, name, DETECTORS[name], ["a", "b"], "DETECTION.SCORE_THRESHOLD", 0)
    with torch.autocast("cpu", torch.bfloat16):
        assert all(loss.isfinite() for loss in task.train().loss(batch()).values())
        (found,) = task.eval().model([batch()[0][0] / 255])
        detected = task.detect(batch()[0][0])
    assert not torch.equal(found["boxes"], found["boxes"].bfloat16().float())
    torch.testing.assert_close(detected, task.detect(batch()[0][0]), rtol=0, atol=0)
    assert set(detected["labels"].tolist()) <= {0, 1}


def test_an_unknown_option_is_refused(config):
    with pytest.raises(UserError, match="Did you mean center_sampling_radius"):
        build(config, "fcos", SMALL | {"options": {"centre_sampling_radius": 1}})


def test_class_rows_follow_their_names():
    given, fresh = {"w": torch.arange(1.0, 7), "other": 5}, {"w": torch.zeros(8)}
    for layer, expected in (
        (ClassLayer("w", 2, "first"), [1, 3, 0, 2, 4, 6, 0, 5]),
        (ClassLayer("w", 2, "last"), [2, 0, 1, 3, 5, 0, 4, 6]),
    ):
        adapted = for_classes(given, fresh, [layer], ["a", "b"], ["b", "c", "a"])
        assert adapted["w"].tolist() == expected and adapted["other"] == 5


@pytest.mark.parametrize("name", DETECTORS)
@pytest.mark.parametrize("classes", [["emu", "disc"], ["emu", "disc", "gnu"]])
def test_fine_tuning_to_other_classes_replaces_the_head(
    config, write_coco, tmp_path, caplog, name, classes
):
    model = ["MODEL.NAME", "resnet", "MODEL", {"NAME": name, "ARGS": DETECTORS[name]}, *SHORT]
    (first := DefaultTrainer(config(*model, "DATASETS.TEST", []))).train()
    images = [{"id": n, "file_name": "a.png", "width": 32, "height": 32} for n in (1, 2)]
    boxes = [{"image_id": 1, "category_id": 0, "bbox": [2, 2, 9, 9]}]
    data = [write_coco(images, boxes, dict(enumerate(classes)))]
    more = ["DATASETS.TRAIN", data, "DATASETS.TEST", data, "OUTPUT_DIR", tmp_path / "tuned"]
    second = DefaultTrainer(
        config(*model, *more, "MODEL.WEIGHTS", tmp_path / "run/model_final.pth")
    )
    old, new = first.model.state_dict(), second.model.state_dict()
    heads = [layer.name for layer in second.model.class_layers]
    assert all(torch.equal(old[key], new[key]) for key in new if key not in heads)
    background = name == "faster_rcnn"
    assert torch.equal(new[heads[0]][background + 1], old[heads[0]][background + 0])
    assert not any(torch.equal(new[heads[0]][background + 0], row) for row in old[heads[0]])
    assert "New head" in caplog.text and "keep their weights: disc." in caplog.text
    assert second.train()["coco_json"]["num_samples"] == 2


@pytest.fixture(params=["Detr", "ConditionalDetr", "Yolos"])
def published(request, tmp_path):
    """A tiny random detector of three classes, as `save_pretrained` writes it."""
    torch.manual_seed(0)
    if request.param == "Yolos":
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        sizes |= {"intermediate_size": 16, "image_size": [64, 64], "num_detection_tokens": 6}
    else:
        resnet = {"embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4}
        sizes = {"d_model": 16, "num_queries": 6, "dropout": 0.0, "backbone": None}
        sizes |= {"use_timm_backbone": False, "use_pretrained_backbone": False}
        sizes |= {"backbone_config": transformers.ResNetConfig(**resnet, out_features=["stage4"])}
        for side in "encoder", "decoder":
            sizes |= {f"{side}_layers": 1, f"{side}_ffn_dim": 16, f"{side}_attention_heads": 2}
    names = dict(enumerate(["cat", "block", "dog"]))
    settings = getattr(transformers, f"{request.param}Config")(**sizes, id2label=names)
    model = transformers.AutoModelForObjectDetection.from_config(settings).eval()
    processor = getattr(transformers, f"{request.param}ImageProcessor")(
        do_resize=False, image_mean=[0.1, 0.2, 0.3], image_std=[0.5, 0.6, 0.7]
    )
    for part in model, processor:
        part.save_pretrained(tmp_path / "published")
    return tmp_path / "published", model, processor


def test_a_transformers_detector_agrees_with_its_library(config, published, caplog):
    folder, model, processor = published
    task = build(config, "hf_detector", {"name": str(folder)}, ["cat", "block", "dog"]).eval()
    image = batch()[0][0]
    with torch.no_grad():
        outputs = model(**processor(image, return_tensors="pt"))
    (expected,) = processor.post_process_object_detection(outputs, 0.05, [(64, 96)])
    order, found = expected["scores"].argsort(descending=True), task.detect(image)
    torch.testing.assert_close(found["scores"], expected["scores"][order])
    inside = expected["boxes"][order].clamp(0).minimum(torch.tensor([96, 64] * 2))
    torch.testing.assert_close(found["boxes"], inside, atol=0.01, rtol=0)
    assert len(order) and sorted(found["labels"]) == sorted(expected["labels"])
    assert "New head" not in caplog.text
    assert_the_loss_splits(task)


def test_a_transformers_detector_is_fine_tuned_and_stands_alone(
    config, published, tmp_path, caplog
):
    folder, model, _ = published
    trainer = DefaultTrainer(config("MODEL.NAME", "hf_detector", "MODEL.ARGS.name", folder, *SHORT))
    key = trainer.model.class_layers[0].name
    old, new = model.state_dict()[key.removeprefix("detector.")], trainer.model.state_dict()[key]
    assert torch.equal(new[1], old[1]) and len(new) == len(old) - 1
    assert "New head" in caplog.text and "keep their weights: block." in caplog.text
    trainer.train()
    folder.rename(tmp_path / "gone")
    task = load_task(tmp_path / "run/model_final.pth", overrides=["MODEL.DEVICE", "cpu"])
    torch.testing.assert_close(
        task.detect(batch()[0][0]), trainer.task.eval().detect(batch()[0][0])
    )


@pytest.mark.parametrize("recipe", ["detection/base", "detection/bccd", "detection/coco"])
def test_each_recipe_loads_a_batch_and_has_a_loss(recipe, tmp_path):
    data = [{"NAME": "shapes", "ARGS": {"count": 2}}]
    words = ["DATASETS.TRAIN", data, "DATASETS.TEST", [], "OUTPUT_DIR", tmp_path]
    words += ["SOLVER.IMS_PER_BATCH", 1, "DATALOADER.NUM_WORKERS", 0, "MODEL.DEVICE", "cpu"]
    with skip_pretrained_weights():
        trainer = DefaultTrainer(load_config(recipe, words))
    (chunk,) = next(trainer.build_train_loader(trainer.train_dataset, trainer.plan).steps(0))
    assert len(chunk.batch[1][0]["boxes"])
    images, targets = batch()  # smaller than the recipe's
    assert sum(trainer.task.train().loss((images[:1], targets[:1])).values()).isfinite()
