import json
import logging
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import torchvision
import transformers
from torchvision.models.detection.fcos import FCOSHead

from toolkit.cli import main
from toolkit.config import CfgNode, load_config
from toolkit.data import DATASET_REGISTRY
from toolkit.engine import DefaultTrainer, load_task
from toolkit.modeling import skip_pretrained_weights
from toolkit.utils import RunError, UserError
from toolkit_detection import DetectionTask, Pyramid, Shapes
from toolkit_detection.masks import decode
from toolkit_detection.models.heads import ClassLayer, for_classes

TINY = {"NAME": "convnet", "ARGS": {"widths": [8, 8, 8], "pool_after": [1, 2, 3]}}
SMALL = {"backbone": TINY, "strides": [8, 16], "channels": 32}
DETECTORS = {
    "fcos": SMALL | {"head_depth": 1},
    "retinanet": SMALL | {"anchor_scales": [2]},
    "faster_rcnn": SMALL
    | {"anchor_scales": [2], "head_width": 16, "options": {"box_batch_size_per_image": 16}},
}
HEADS = {"mask_rcnn": {"mask_widths": [8]}, "keypoint_rcnn": {"keypoint_widths": [8]}}
OUTLINED = [{"NAME": "outlined", "ARGS": {"count": 8}}]
SHORT = ["SOLVER.MAX_ITER", 2, "SOLVER.IMS_PER_BATCH", 2, "TEST.MAX_BATCHES", 1]


@pytest.fixture(autouse=True)
def log_the_new_heads(caplog):
    caplog.set_level(logging.INFO, "toolkit")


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
    for image, target in zip(images, targets, strict=True):
        target["masks"] = (image > 128)[: len(target["boxes"])].byte()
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
    given, model = {"w": torch.arange(1.0, 7), "other": 5}, torch.nn.Module()
    model.register_buffer("w", torch.zeros(8))
    for layer, expected in (
        (ClassLayer("w", 2, "first"), [1, 3, 0, 2, 4, 6, 0, 5]),
        (ClassLayer("w", 2, "last"), [2, 0, 1, 3, 5, 0, 4, 6]),
    ):
        model.class_layers = [layer]
        adapted = for_classes(given, model, ["a", "b"], ["b", "c", "a"], "a file")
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
    assert second.train()["boxes"]["num_samples"] == 2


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


@pytest.mark.parametrize(
    "recipe",
    ["detection/base", "detection/bccd", "detection/coco", "detection/masks", "detection/nuclei"],
)
def test_each_recipe_loads_a_batch_and_has_a_loss(recipe, tmp_path):
    data = [{"NAME": "outlined", "ARGS": {"count": 2}}]
    words = ["DATASETS.TRAIN", data, "DATASETS.TEST", [], "OUTPUT_DIR", tmp_path]
    words += ["SOLVER.IMS_PER_BATCH", 1, "DATALOADER.NUM_WORKERS", 0, "MODEL.DEVICE", "cpu"]
    with skip_pretrained_weights():
        trainer = DefaultTrainer(load_config(recipe, words))
    (chunk,) = next(trainer.build_train_loader(trainer.train_dataset, trainer.plan).steps(0))
    assert len(chunk.batch[1][0]["boxes"])
    images, targets = batch()  # smaller than the recipe's
    assert sum(trainer.task.train().loss((images[:1], targets[:1])).values()).isfinite()


def rcnn(name):
    arguments = DETECTORS["faster_rcnn"] | HEADS[name]
    return ["MODEL", {"NAME": name, "ARGS": arguments}, "DETECTION.MAX_DETECTIONS", 8]


@pytest.mark.parametrize(("name", "kind"), [("mask_rcnn", "mask"), ("keypoint_rcnn", "keypoints")])
def test_masks_and_keypoints_are_trained_scored_and_predicted(config, tmp_path, name, kind):
    data = ["DATASETS.TRAIN", OUTLINED, "DATASETS.TEST", OUTLINED, "DETECTION.KEYPOINT_SIGMAS", 0.1]
    trainer = DefaultTrainer(config(*rcnn(name), *data, *SHORT, "SOLVER.WEIGHT_DECAY", 0))
    head = trainer.model.get_submodule(f"roi_heads.{name.removesuffix('_rcnn')}_head")
    before = [parameter.clone() for parameter in head.parameters()]
    assert f"{kind}/AP50" in trainer.train()["outlined"]
    assert not any(map(torch.equal, before, head.parameters()))
    Shapes(size=80)[1][0].save(tmp_path / "a.png")
    files = [tmp_path / "run", tmp_path / "a.png", "--output", tmp_path / "out.json", "--draw"]
    assert main(["predict", *map(str, files), "--device", "cpu"]) == 0
    entry = json.loads((tmp_path / "out.json").read_text())[0]
    if kind == "mask":
        assert decode(entry["segmentation"]).shape == (80, 120)
    else:
        assert len(entry["keypoints"]) == 6


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("mask_rcnn", [], "MODEL learns masks"),
        ("keypoint_rcnn", [], "MODEL learns keypoints"),
        ("keypoint_rcnn", ["DATASETS.TRAIN", OUTLINED, "DATASETS.TEST", OUTLINED], "SIGMAS"),
    ],
)
def test_what_the_data_lacks_is_refused_before_training(config, tmp_path, name, data, message):
    with pytest.raises(UserError, match=message):
        DefaultTrainer(config(*rcnn(name), *data, *SHORT)).train()
    assert not list(tmp_path.glob("run/*.pth"))


def test_one_object_without_a_mask_is_refused_before_training(config, write_coco):
    images = [{"id": n, "file_name": f"{n}.png", "width": 32, "height": 32} for n in (1, 2)]
    boxes = [{"image_id": n, "category_id": 0, "bbox": [2, 2, 9, 9]} for n in (1, 2)]
    boxes[0]["segmentation"] = [[2, 2, 11, 2, 11, 11]]
    data = ["DATASETS.TRAIN", [write_coco(images, boxes, {0: "disc"})], "DATASETS.TEST", []]
    with pytest.raises(UserError, match=r"without one: .*2\.png"):
        DefaultTrainer(config(*rcnn("mask_rcnn"), *data, *SHORT))


def current_model(kind, folder):
    """Saves a tiny random model of one of transformers' newer architectures, of two classes."""
    torch.manual_seed(0)
    stages = {"out_features": ["stage2", "stage3", "stage4"]}
    resnet = {"embedding_size": 8, "hidden_sizes": [16] * 4, "depths": [1] * 4}
    if kind == "Mask2Former":
        stages["out_features"].insert(0, "stage1")
        sizes = {"feature_size": 32, "mask_feature_size": 32, "hidden_dim": 32}
        sizes |= {"encoder_feedforward_dim": 16, "dim_feedforward": 16, "num_attention_heads": 2}
        sizes |= {"train_num_points": 64}
        loader, processor = transformers.AutoModelForUniversalSegmentation, "Mask2Former"
    else:
        sizes = {"d_model": 16, "encoder_hidden_dim": 16, "encoder_in_channels": [16] * 3}
        sizes |= {"decoder_in_channels": [16] * 3, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
        sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "num_denoising": 6}
        loader, processor = transformers.AutoModelForObjectDetection, "RTDetr"
    settings = getattr(transformers, f"{kind}Config")(
        backbone_config=transformers.ResNetConfig(**resnet, **stages),
        encoder_layers=1,
        decoder_layers=2,
        num_queries=6,
        id2label={0: "disc", 1: "block"},
        **sizes,
    )
    model = loader.from_config(settings)
    # Some heads start at zero, which would make all queries tie.
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(folder)
    size = {"height": 64, "width": 64}
    processor = getattr(transformers, f"{processor}ImageProcessor")(size=size)
    processor.save_pretrained(folder)
    return loader.from_pretrained(folder), processor


@pytest.mark.parametrize("kind", ["RTDetr", "DFine", "Mask2Former"])
def test_a_current_transformers_model_trains_as_in_a_plain_loop(config, tmp_path, kind):
    model, processor = current_model(kind, tmp_path)
    task = build(config, "hf_detector", {"name": str(tmp_path)})
    samples = [
        DATASET_REGISTRY.get("outlined")()[index] for index in (0, 15, 3)
    ]  # square, and one is empty
    images = [torchvision.transforms.functional.pil_to_tensor(image) for image, _ in samples]
    targets = [target for _, target in samples]
    inputs = {"pixel_values": processor(images, return_tensors="pt")["pixel_values"]}
    if kind == "Mask2Former":
        inputs["mask_labels"] = [target["masks"].float() for target in targets]
        inputs["class_labels"] = [target["labels"] for target in targets]
    else:
        inputs["labels"] = [
            {
                "class_labels": target["labels"],
                "boxes": torchvision.ops.box_convert(target["boxes"], "xyxy", "cxcywh") / 64,
            }
            for target in targets
        ]
    boxes = sum(len(target["labels"]) for target in targets)

    def our_loss():
        # The empty image counts as one object here, and as none in the library.
        terms = task.loss((images, targets))
        classes = terms.get("classification", 0)
        return classes + (sum(terms.values()) - classes) * (boxes + 1) / boxes

    for module, loss in (model, lambda: model(**inputs).loss), (task, our_loss):
        optimizer = torch.optim.SGD(module.train().parameters(), 1e-4)
        for step in range(2):
            torch.manual_seed(step)
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
    ours, before = task.model.detector.state_dict(), type(model).from_pretrained(tmp_path)
    torch.testing.assert_close(ours, model.state_dict(), atol=2e-5, rtol=1e-3)
    assert max((ours[key] - p).abs().max() for key, p in before.named_parameters()) > 2e-4


def test_a_segmenters_masks_are_its_librarys(config, tmp_path):
    model, processor = current_model("Mask2Former", tmp_path)
    task = build(config, "hf_detector", {"name": str(tmp_path)}, ["disc", "block"]).eval()
    image = Shapes()[0][0]
    with torch.no_grad():
        outputs = model(**processor(image, return_tensors="pt"))
    logits = torch.nn.functional.interpolate(outputs.masks_queries_logits, 64, mode="bilinear")[0]
    found = task.detect(image)
    assert len(found["masks"]) > 2
    for mask, box in zip(map(decode, found["masks"]), found["boxes"], strict=True):
        assert (mask != (logits > 0)).float().mean((1, 2)).min() < 0.02
        assert (torchvision.ops.masks_to_boxes(mask[None])[0] - box).abs().max() <= 2


def test_a_published_model_is_scored_as_it_is(config, published, write_coco, tmp_path):
    folder, model, processor = published
    image = {"id": 1, "file_name": "a.png", "width": 96, "height": 64}
    with torch.no_grad():
        outputs = model(**processor(torch.zeros(3, 64, 96, dtype=torch.uint8), return_tensors="pt"))
    (found,) = processor.post_process_object_detection(outputs, 0.05, [(64, 96)])
    best = found["scores"].argmax()
    left, top, right, bottom = (
        found["boxes"][best].clamp(0).minimum(torch.tensor([96, 64] * 2)).tolist()
    )
    truth = {"image_id": 1, "category_id": 5, "bbox": [left, top, right - left, bottom - top]}
    data = write_coco([image], [truth], {5: model.config.id2label[int(found["labels"][best])]})
    words = ["MODEL.NAME", "hf_detector", "MODEL.ARGS.name", folder, "INPUT.SIZE", 64]
    assert DefaultTrainer.test(config(*words, "DATASETS.TEST", [data]))["boxes"]["AR"] == 1
    first = json.loads((tmp_path / "run/eval/boxes/coco_results.json").read_text())[0]
    assert first["score"] == pytest.approx(float(found["scores"][best]), abs=1e-5)


def test_an_untrained_model_is_not_scored(config):
    with pytest.raises(UserError, match="no weights to evaluate"):
        DefaultTrainer.test(config())


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Makes a random file stand in for a detector's COCO weights, and loads that model."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))

    def make(name, **options):
        torch.manual_seed(0)
        weights = torchvision.models.get_model_weights(name).DEFAULT
        file = tmp_path / "hub/checkpoints" / Path(weights.url).name
        file.parent.mkdir(parents=True)
        model = torchvision.models.get_model(name, weights_backbone=None)
        for layer in model.backbone.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1
        model.backbone(torch.randn(2, 3, 128, 128))  # gives the statistics sensible values
        torch.save(model.state_dict(), file)
        return torchvision.models.get_model(name, weights=weights, **options).eval()

    return make


@pytest.mark.parametrize(
    "name",
    [
        "fasterrcnn_mobilenet_v3_large_320_fpn",
        "ssdlite320_mobilenet_v3_large",
        *(
            pytest.param(f"{kind}_resnet50_fpn", marks=pytest.mark.slow)
            for kind in ("maskrcnn", "keypointrcnn", "retinanet")
        ),
    ],
)
def test_torchvisions_trained_detectors_load_by_name(config, stand_in, caplog, name):
    few = {"rpn_post_nms_top_n_test": 10} if "rcnn" in name else {}
    theirs = stand_in(name, **few)
    heads = getattr(theirs, "roi_heads", theirs)
    heads.score_thresh, heads.nms_thresh, heads.detections_per_img = 0, 0.5, 5
    words = ["MODEL", {"NAME": f"torchvision/{name}", "ARGS": {"options": few}}, "INPUT.SIZE", 64]
    cfg = config(*words, "DETECTION.SCORE_THRESHOLD", 0, "DETECTION.MAX_DETECTIONS", 5)
    task, image = DetectionTask(cfg, {}).eval(), batch()[0][0]
    if "ssd" not in name:
        theirs.transform.min_size = (64,)
    with torch.no_grad():
        (expected,), found = theirs([image / 255]), task.detect(image)
    torch.testing.assert_close(found["scores"], expected["scores"], atol=1e-3, rtol=0)
    torch.testing.assert_close(found["boxes"], expected["boxes"], atol=0.1, rtol=0)
    assert [task.info["category_ids"][k] for k in found["labels"]] == expected["labels"].tolist()

    tuned = DetectionTask(cfg, {"classes": ["emu", "person"]}).train()
    assert "keep their weights: person." in caplog.text and tuned.model.class_layers
    for layer in tuned.model.class_layers:
        new, old = (model.get_parameter(layer.name) for model in (tuned.model, theirs))
        slots = 3 if layer.background else 2
        rows = new.view(layer.groups, slots, -1)
        assert torch.equal(rows[:, -1], old.view(layer.groups, -1, rows.shape[2])[:, 1])
    assert not any(m.training for m in tuned.modules() if isinstance(m, torch.nn.BatchNorm2d))


def test_weights_that_cannot_be_read_are_named(config, tmp_path, monkeypatch):
    def offline(*args, **kwargs):
        raise OSError("no connection")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", offline)
    with pytest.raises(UserError, match=r"no connection.*copy https://"):
        DetectionTask(config("MODEL.NAME", "torchvision/ssdlite320_mobilenet_v3_large"), {})


@pytest.mark.parametrize(
    "name",
    [
        "mask_rcnn",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("fcos", "retinanet", "keypoint_rcnn", "RTDetr", "Mask2Former")
        ),
    ],
)
def test_the_onnx_graph_detects_what_the_checkpoint_does(config, tmp_path, name):
    if name in HEADS:
        model = rcnn(name)
    elif name in DETECTORS:
        model = ["MODEL", {"NAME": name, "ARGS": DETECTORS[name]}]
    else:
        current_model(name, tmp_path / "start")
        model = ["MODEL.NAME", "hf_detector", "MODEL.ARGS.name", tmp_path / "start"]
    data = ["DATASETS.TRAIN", OUTLINED, "DATASETS.TEST", [], "DETECTION.SCORE_THRESHOLD", 0.001]
    if name == "Mask2Former":  # A faster start would leave it with empty masks.
        data += ["SOLVER.BASE_LR", 1e-5]
    DefaultTrainer(config(*model, *data, *SHORT)).train()
    assert main(["export", str(tmp_path / "run"), "--output", str(tmp_path / "m.onnx")]) == 0
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    image = batch()[0][2]  # of another shape than the graph was traced or checked with
    found = load_task(tmp_path / "run", overrides=["MODEL.DEVICE", "cpu"]).detect(image)
    boxes, scores, labels, *more = session.run(None, {"image": image.numpy() / np.float32(255)})
    assert len(more) == {"mask_rcnn": 2, "keypoint_rcnn": 1, "Mask2Former": 1}.get(name, 0)
    np.testing.assert_allclose(scores[0], found["scores"][0], atol=1e-4)
    np.testing.assert_allclose(boxes[0], found["boxes"][0], atol=0.05)
    assert labels[0] == found["labels"][0] and scores.min() > 0.001
    info = json.loads(session.get_modelmeta().custom_metadata_map["toolkit_info"])
    assert info["classes"] == ["disc", "block"] and info["limits"] == [64, 107]


def test_a_graph_that_differs_from_its_model_is_not_written(config, tmp_path):
    DefaultTrainer(config(*SHORT, "DATASETS.TEST", [])).train()
    task = load_task(tmp_path / "run", overrides=["MODEL.DEVICE", "cpu"])

    def shift_when_traced(module, inputs, outputs):
        return outputs | {
            "bbox_regression": outputs["bbox_regression"] + float(torch.jit.is_tracing())
        }

    task.model.head.register_forward_hook(shift_when_traced)
    with torch.no_grad(), pytest.raises(RunError, match="differ from the checkpoint's"):
        task.exporters()["onnx"](task, tmp_path / "m.onnx")
    assert not (tmp_path / "m.onnx").exists()


def test_an_exported_folder_detects_what_the_checkpoint_does(config, tmp_path):
    current_model("RTDetr", tmp_path / "start")
    model = ["MODEL.NAME", "hf_detector", "MODEL.ARGS.name", tmp_path / "start", "INPUT.SIZE", 96]
    DefaultTrainer(config(*model, *SHORT, "INPUT.MEAN", [0.3], "DATASETS.TEST", [])).train()
    command = ["export", str(tmp_path / "run"), "--format", "transformers"]
    assert main([*command, "--output", str(tmp_path / "out")]) == 0
    image = Shapes(size=96)[0][0]
    best = transformers.pipeline("object-detection", str(tmp_path / "out"), device="cpu")(
        image, threshold=0
    )[0]
    task = load_task(tmp_path / "run", overrides=["MODEL.DEVICE", "cpu"])
    found = task.detect(image)
    assert best["score"] == pytest.approx(float(found["scores"][0]), abs=1e-4)
    assert best["label"] == task.classes[found["labels"][0]]
    assert str(tmp_path) not in "".join(f.read_text() for f in tmp_path.glob("out/*.json"))


def test_anchors_get_torchvisions_overlaps(config):
    rpn = build(config, "faster_rcnn", DETECTORS["faster_rcnn"]).model.rpn
    boxes = torchvision.ops.box_convert(torch.rand(300, 4) * 50, "xywh", "xyxy")
    expected = torchvision.ops.box_iou(boxes[:9], boxes)
    assert torch.equal(rpn.box_similarity(boxes[:9], boxes), expected)


@pytest.mark.parametrize(
    "name",
    ["mask_rcnn", *(pytest.param(n, marks=pytest.mark.slow) for n in ("DFine", "Mask2Former"))],
)
def test_a_model_that_samples_trains_on_a_split_batch(config, tmp_path, name):
    model = ["MODEL.NAME", "hf_detector", "MODEL.ARGS.name", tmp_path / "start"]
    if name in HEADS:
        model = rcnn(name)
    else:
        current_model(name, tmp_path / "start")
    words = ["SOLVER.MAX_ITER", 1, "SOLVER.IMS_PER_BATCH", 4, "SOLVER.ACCUMULATION_STEPS", 2]
    DefaultTrainer(config(*model, *words, "DATASETS.TRAIN", OUTLINED, "DATASETS.TEST", [])).train()
    assert json.loads((tmp_path / "run/metrics.json").read_text().splitlines()[0])["loss"] > 0


@pytest.mark.parametrize("count", [0, 30])
def test_fast_pooling_equals_torchvisions(config, count):
    task = build(config, "faster_rcnn", DETECTORS["faster_rcnn"]).train()
    maps = [torch.randn(2, 4, 40 // side, 56 // side, requires_grad=True) for side in (1, 2)]
    corners = torch.rand(count, 2) * 500 - 60  # Some regions are tiny, and some leave the image.
    boxes = list(torch.cat([corners, corners + torch.rand(count, 2) ** 3 * 400], 1).tensor_split(2))
    results = []
    for on in False, True:
        task.shortcuts()[0].switch(on)
        pooled = task.model.roi_heads.box_roi_pool(dict(zip("01", maps, strict=True)), boxes, [])
        results.append([pooled, *torch.autograd.grad(pooled.square().sum(), maps)])
    assert "Bag" in str(pooled.grad_fn.next_functions[0][0].next_functions)
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)
