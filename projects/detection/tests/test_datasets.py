import json
import multiprocessing.reduction
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from pycocotools.coco import COCO

from toolkit.data import DATASET_REGISTRY, index_of
from toolkit.utils import UserError
from toolkit_detection import (
    DetectionTask,
    coco_json,
    dataset_dicts,
    instance_folder,
    voc_folder,
    yolo_folder,
)
from toolkit_detection.data import files as box_files
from toolkit_detection.geometry import turned_back
from toolkit_detection.masks import decode

IMAGES = [{"id": n, "file_name": f"{n}.jpg", "width": 40, "height": 20} for n in (70, 5)]
CATEGORIES = {90: "dog", 3: "cat"}


def box(bbox, category=3, image=70, **more):
    return {"image_id": image, "category_id": category, "bbox": bbox, **more}


def read(entry, **more):
    return coco_json(**entry["ARGS"], **more)


def named(dataset, index):
    target = dataset[index][1]
    names = [dataset.classes[label] for label in target["labels"]]
    return list(zip(names, target["boxes"].round(decimals=6).tolist(), strict=True))


def test_coco_with_sparse_ids_a_crowd_and_an_empty_image(write_coco, caplog):
    boxes = [box([1, 2, 3, 4], 90, area=7, segmentation=[[1, 2]]), box([5, 6, 7, 8], iscrowd=1)]
    dataset = read(write_coco(IMAGES, boxes, CATEGORIES))
    assert dataset.classes == ["cat", "dog"] and dataset.category_ids == {"cat": 3, "dog": 90}
    assert named(dataset, 0) == [("dog", [1, 2, 4, 6]), ("cat", [5, 6, 12, 14])]
    (image, first), (_, second) = dataset
    assert image.size == (20, 40) and (first["image_id"], second["image_id"]) == (70, 5)
    assert first["iscrowd"].tolist() == [False, True] and first["area"].tolist() == [7, 56]
    assert second["boxes"].shape == (0, 4) and not caplog.text


def test_doubtful_boxes_are_counted(write_coco, caplog):
    bboxes = [[1, 1, 0, 5], [9, 9, -3, 2], [40, 0, 5, 5], [30, 10, 20, 5], [0, 0, 40.5, 20]]
    read(write_coco(IMAGES, [box(each) for each in bboxes], CATEGORIES))
    assert "4 of 5 boxes have no area or reach outside" in caplog.text
    assert all(record.caveat and "70.jpg" in record.message for record in caplog.records)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (box([1, 2, 3, 4], image=6), "no image has its image_id"),
        (box([1, 2, 3, 4], category=4), "no category has its category_id"),
        (box([1, 2, 3]), "its bbox is not"),
        (box([1, 2, 3, 4], segmentation=[1, 2, 3, 4, 5, 6]), "where a list of numbers belongs"),
        (box([1, 2, 3, 4], segmentation={"size": [20, 40], "counts": [9]}), "do not add up"),
        (box([1, 2, 3, 4], segmentation={"size": [2, 4], "counts": [8]}), "states 4×2"),
        (box([1, 2, 3, 4], keypoints=[1, 2, 3, 4]), "4 numbers for its keypoints"),
        (box([1, 2, 3, float("nan")]), "not finite"),
        ({"image_id": 5, "category_id": 3}, "it has no 'bbox'"),
        (box([0.1, 0.2, 0.3, 0.4]), "must be in pixels"),
    ],
)
def test_a_wrong_coco_annotation_is_named(write_coco, entry, message):
    with pytest.raises(UserError, match=message) as caught:
        read(write_coco(IMAGES, [entry], CATEGORIES))
    assert "boxes.json" in str(caught.value)


def test_wrong_paths_and_files_are_named(write_coco, tmp_path):
    entry = write_coco(IMAGES, [], CATEGORIES)
    annotations, folder = map(Path, entry["ARGS"].values())
    with pytest.raises(UserError, match=r"no folder .*dat\. Correct"):
        coco_json(annotations, tmp_path / "dat")
    with pytest.raises(UserError, match=r"(?s)2 unreadable.*70\.jpg"):
        coco_json(annotations, tmp_path)
    Image.new("RGB", (20, 10)).save(folder / "5.jpg")
    with pytest.raises(UserError, match=r"5\.jpg is 20×10 pixels, but .* states 40×20"):
        read(entry)
    for text, message in ("{", "not valid JSON"), ("[]", "has no list `images`"):
        annotations.write_text(text)
        with pytest.raises(UserError, match=message):
            read(entry)


@pytest.mark.parametrize("is_large", [False, True])
def test_a_cut_image_is_named_or_skipped(write_coco, config, monkeypatch, caplog, is_large):
    if is_large:
        monkeypatch.setattr(box_files, "_DECODE_ALL_BELOW", 0)
    entry = write_coco(IMAGES, [box([1, 2, 3, 4], image=5)], CATEGORIES)
    path = Path(entry["ARGS"]["images"], "70.jpg")
    Image.effect_noise((40, 20), 80).save(path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"(?s)1 unreadable.*70\.jpg"):
        read(entry)
    dataset = read(entry, cfg=config("DATASETS.SKIP_UNREADABLE", True))
    assert len(dataset) == 1 and named(dataset, 0) == [("cat", [1, 2, 4, 6])]
    assert "70.jpg" in caplog.text


def save_turned(path, orientation):
    """Stored as 40×20 pixels, with a white block at [4, 2, 16, 10]."""
    image, exif = Image.new("L", (40, 20)), Image.Exif()
    image.paste(255, (4, 2, 16, 10))
    exif[ExifTags.Base.Orientation] = orientation
    path.parent.mkdir(exist_ok=True)
    image.save(path, exif=exif, quality=100)


def white_block(image):
    return list(image.to_pil().point(lambda value: 255 * (value > 128)).getbbox())


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
def test_boxes_on_stored_pixels_turn_with_the_image(
    write_coco, tmp_path, monkeypatch, orientation, name
):
    monkeypatch.setattr(box_files, "_DECODE_ALL_BELOW", 0)
    save_turned(tmp_path / "data" / name, orientation)
    shape = {"segmentation": [[4, 2, 16, 2, 16, 10, 4, 10]], "keypoints": [5.5, 3.5, 2]}
    entry = write_coco([IMAGES[0] | {"file_name": name}], [box([4, 2, 12, 8], **shape)], CATEGORIES)
    image, target = read(entry, exif="stored")[0]
    assert target["boxes"].tolist() == [white_block(image)]
    white = image.to_tensor()[0] > 128
    assert torch.equal(decode(target["masks"][0]).bool(), white)
    x, y, _ = target["keypoints"][0, 0].int()
    assert white[y, x]
    stored = turned_back(target, target["turn"], image.size)
    assert stored["boxes"].tolist() == [[4, 2, 16, 10]]
    assert stored["keypoints"].tolist() == [[[5.5, 3.5, 2]]]
    assert decode(stored["masks"][0])[2:10, 4:16].all()


@pytest.mark.parametrize(("size", "bbox"), [((40, 20), [4, 2, 12, 8]), ((20, 40), [10, 4, 8, 12])])
def test_the_stated_size_tells_how_a_turned_image_was_labelled(
    write_coco, tmp_path, caplog, size, bbox
):
    save_turned(tmp_path / "data/70.jpg", 6)
    stated = IMAGES[0] | {"width": size[0], "height": size[1]}
    image, target = read(write_coco([stated], [box(bbox)], CATEGORIES))[0]
    assert target["boxes"].tolist() == [white_block(image)] and not caplog.text


def test_a_turn_that_no_size_explains_is_refused(write_coco, tmp_path):
    save_turned(tmp_path / "data/70.jpg", 3)
    entry = write_coco(IMAGES[:1], [box([24, 10, 12, 8])], CATEGORIES)
    with pytest.raises(UserError, match="exif: upright"):
        read(entry)
    image, target = read(entry, exif="upright")[0]
    assert target["boxes"].tolist() == [white_block(image)]


def test_masks_and_keypoints_are_read_as_pycocotools_reads_them(write_coco):
    two_parts = [[1.5, 2, 9, 2.2, 5, 11], [20, 3, 30, 3, 30, 9, 20, 9]]
    objects = [
        box([1, 2, 29, 9], segmentation=two_parts, keypoints=[3, 4, 2, 0, 0, 0]),
        box([2, 0, 2, 20], segmentation={"size": [20, 40], "counts": [45, 30, 725]}, iscrowd=1),
        box([2, 0, 2, 20], segmentation={"size": [20, 40], "counts": "]1n0ef0"}),
    ]
    entry = write_coco(IMAGES, objects, CATEGORIES)
    (_, target), (_, empty) = coco_json(entry["ARGS"]["annotations"])
    truth = COCO(entry["ARGS"]["annotations"])
    expected = np.stack([truth.annToMask(each) for each in truth.imgToAnns[70]])
    assert np.array_equal([decode(mask) for mask in target["masks"]], expected)
    assert target["area"].tolist() == expected.sum((1, 2)).tolist() and target["area"][2] == 30
    assert target["keypoints"].tolist() == [[[3, 4, 2], [0, 0, 0]], *[[[0, 0, 0]] * 2] * 2]
    assert empty["masks"] == [] and empty["keypoints"].shape == (0, 2, 3)


def test_roboflows_unused_top_category_may_repeat_a_name(write_coco):
    dataset = read(write_coco(IMAGES, [box([1, 2, 3, 4], 1)], {0: "cell", 1: "cell"}))
    assert dataset.category_ids == {"cell": 1}
    with pytest.raises(UserError, match="twice"):
        read(write_coco(IMAGES, [box([1, 2, 3, 4], n) for n in (0, 1)], {0: "cell", 1: "cell"}))


def test_detectron2s_dicts_are_registered_as_they_are(config, tmp_path):
    path = str(write(tmp_path, {"a.png": None}) / "a.png")
    outline = [[4, 2, 16, 2, 16, 10, 4, 10]]
    objects = [
        {
            "bbox": np.array([4, 2, 16, 10]),
            "bbox_mode": 0,
            "category_id": 1,
            "segmentation": outline,
        },
        {"bbox": [4, 2, 12, 8], "bbox_mode": 1, "category_id": 0, "segmentation": outline},
    ]
    dicts = [{"file_name": path, "height": 20, "width": 40, "image_id": 7, "annotations": objects}]
    DATASET_REGISTRY.register(lambda: dicts, name="plain_dicts")
    dataset = DetectionTask.build_train_dataset(config("DATASETS.TRAIN", "plain_dicts"))
    assert named(dataset, 0) == [("1", [4, 2, 16, 10]), ("0", [4, 2, 16, 10])]
    assert dataset[0][1]["image_id"] == 7 and dataset[0][1]["area"].tolist() == [96, 96]
    assert named(dataset_dicts(dicts, ["cat", "dog"]), 0)[0][0] == "dog"
    with pytest.raises(UserError, match="no index into thing_classes"):
        dataset_dicts(dicts, ["cat"])
    objects[0]["bbox_mode"] = 4  # a rotated box
    with pytest.raises(UserError, match="not an upright box"):
        dataset_dicts(dicts)


@pytest.mark.parametrize("name", ["images/a_mask.png", "masks/a.png", "masks/a_mask.png"])
def test_an_image_with_an_id_for_each_instance(tmp_path, name):
    write(tmp_path, {"images/a.jpg": None, name: None})
    ids = np.zeros((20, 40), np.uint16)
    ids[2:10, 4:16], ids[8:12, 10:30] = 3, 700
    Image.fromarray(ids).save(tmp_path / name)
    folders = tmp_path / "images", (tmp_path / name).parent
    dataset = instance_folder(*folders, "cell")
    assert named(dataset, 0) == [("cell", [4, 2, 16, 10]), ("cell", [10, 8, 30, 12])]
    assert np.array_equal([decode(mask) for mask in dataset[0][1]["masks"]], [ids == 3, ids == 700])
    ids[0] = 255
    Image.fromarray(ids).save(tmp_path / name)
    with pytest.raises(UserError, match="has the number 255"):
        instance_folder(*folders)
    assert len(instance_folder(*folders, background=[0, 255])[0][1]["boxes"]) == 2


def test_a_worker_is_sent_handles_and_not_the_annotations(write_coco):
    """A forked worker copies the Python objects that it touches; a spawned one gets a pickle."""
    sizes = []
    for count in 2, 1000:
        images = [IMAGES[0] | {"id": n} for n in range(count)]
        boxes = [box([1, 2, 3, 4], image=n) for n in range(count) for _ in range(7)]
        dataset = read(write_coco(images, boxes, CATEGORIES))
        sent = multiprocessing.reduction.ForkingPickler.dumps(dataset)
        assert named(multiprocessing.reduction.ForkingPickler.loads(sent), -1) == named(dataset, 0)
        sizes.append(len(sent))
    assert sizes[1] - sizes[0] < 200


def xml(*objects):
    parts = "".join(
        f"<object><name>{name}</name><difficult>{difficult}</difficult>"
        "<part><name>head</name><bndbox><xmin>0</xmin></bndbox></part>"
        "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
        "</object>".format(*corners)
        for name, corners, difficult in objects
    )
    return f"<annotation><size><width>40</width><height>20</height></size>{parts}</annotation>"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if text is None:
            Image.new("RGB", (40, 20)).save(root / name)
        else:
            (root / name).write_bytes(text.encode())
    return root


def test_voc_with_splits(tmp_path):
    files = {
        "Annotations/a.xml": "\ufeff" + xml((" dog ", [1, 2.5, 9, 8], 0), ("cat", [3, 3, 6, 6], 1)),
        "Annotations/b.1.XML": xml(),
        "Annotations/c.xml": xml(("emu", [1, 1, 5, 5], 0)),
        "ImageSets/Main/train.txt": "\ufeffb.1\r\n\r\na.jpg \r\n",
        "ImageSets/Main/wrong.txt": "d",
        **dict.fromkeys(["JPEGImages/a.JPG", "JPEGImages/b.1.png", "JPEGImages/c.jpg"]),
    }
    dataset = voc_folder(write(tmp_path, files), "train")
    assert [target["image_id"] for _, target in dataset] == ["b.1", "a"]
    assert named(dataset, 1) == [("dog", [1, 2.5, 9, 8]), ("cat", [3, 3, 6, 6])]
    assert dataset[1][1]["difficult"].tolist() == [False, True]
    assert voc_folder(tmp_path).classes == ["cat", "dog", "emu"]
    for split, message in ("trian", "Did you mean train"), ("wrong", "lists 'd', which has no XML"):
        with pytest.raises(UserError, match=message):
            voc_folder(tmp_path, split)
    for text in "<annotation>", xml(("dog", [1, "2,5", 9, 8], 0)), xml(("", [1, 2, 9, 8], 0)):
        with pytest.raises(UserError, match=r"annotation .*a\.xml"):
            voc_folder(write(tmp_path, {"Annotations/a.xml": text}), "train")


def test_voc_beside_its_images(tmp_path, caplog):
    objects = ("Dog", [1, 2, 9, 8], 0), ("dog", [1, 2, 9, 8], 0)
    write(tmp_path, {"valid/a.xml": xml(*objects), "valid/a.jpg": None, "valid/b.jpg": None})
    with pytest.raises(UserError, match=r"1 images have no XML file.*b\.jpg"):
        voc_folder(tmp_path, "val")
    assert len(voc_folder(tmp_path, "val", unlabelled="skip")) == 1
    assert named(voc_folder(tmp_path, "val", unlabelled="empty"), 1) == []
    assert "both 'Dog' and 'dog'" in caplog.text


@pytest.mark.parametrize(
    ("images", "labels", "names"),
    [
        ("images/val", "labels/val", {"data.yaml": "names: {0: no, 1: big dog}"}),
        ("val/images", "val/labels", {"data.yaml": "nc: 2\nnames: [no, big dog]"}),
        ("val", "val", {"val/classes.txt": "\ufeffno\r\nbig dog\r\n\r\n"}),
        ("valid", "valid", {"valid/_darknet.labels": "no\nbig dog", "valid/README.txt": "Hello"}),
    ],
)
def test_yolo(tmp_path, caplog, images, labels, names):
    lines = "1 0.5 0.25 0.2 0.3\r\n\r\n0\t0.1 0.1  0.3 0.2 0.2 0.9\n"
    files = {f"{images}/a.jpg": None, f"{images}/b.png": None, f"{labels}/a.txt": lines}
    dataset = yolo_folder(write(tmp_path, files | names), "val")
    assert named(dataset, 0) == [("big dog", [16, 2, 24, 8]), ("no", [4, 2, 12, 18])]
    assert named(dataset, 1) == [] and dataset.category_ids == {"no": 0, "big dog": 1}
    assert not caplog.text


def test_yolo_outlines_and_poses(tmp_path):
    write(tmp_path, {"a.jpg": None, "a.txt": "0 0.1 0.1 0.4 0.1 0.4 0.5 0.1 0.5"})
    (mask,) = yolo_folder(tmp_path, classes=["cat"])[0][1]["masks"]
    assert decode(mask)[2:10, 4:16].sum() == decode(mask).sum() == 96
    for numbers, line in (3, "0.4 0.5 1 0 0 0"), (2, "0.4 0.5 0 0"):
        write(tmp_path, {"a.txt": f"0 0.5 0.5 0.4 0.4 {line}"})
        with pytest.raises(UserError, match="may be outlines or poses"):
            yolo_folder(tmp_path, classes=["cat"])
        write(tmp_path, {"data.yaml": f"names: [a]\nkpt_shape: [2, {numbers}]\nflip_idx: [1, 0]"})
        dataset = yolo_folder(tmp_path, classes=["cat"])
        assert named(dataset, 0) == [("cat", [12, 6, 28, 14])] and dataset.keypoint_flip == [1, 0]
        assert dataset[0][1]["keypoints"].tolist() == [[[16, 10, 4 - numbers], [0, 0, 0]]]
        (tmp_path / "data.yaml").unlink()


def test_yolo_labels_without_their_image_are_refused(tmp_path, config):
    line = "0 0.5 0.5 0.1 0.1"
    write(tmp_path, {"a.jpg": None, "a.txt": line, "lost.txt": line})
    with pytest.raises(UserError, match=r"(?s)1 unreadable.*lost"):
        yolo_folder(tmp_path, classes=["cat"])
    assert (
        len(yolo_folder(tmp_path, "", ["cat"], cfg=config("DATASETS.SKIP_UNREADABLE", True))) == 1
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("2 0.5 0.5 0.1 0.1", "no class 2"),
        ("0 20 10 5 5", "not between 0 and 1"),
        ("0 0.5 0.5 0.1 0.1 0.9", "it has 6 numbers"),
        ("0 0,5 0,5 0,1 0,1", "0,5"),
    ],
)
def test_a_wrong_yolo_line_is_named(tmp_path, line, message):
    write(tmp_path, {"a.jpg": None, "a.txt": f"\n{line}"})
    with pytest.raises(UserError, match=rf"a\.txt, line 2: .*{message}"):
        yolo_folder(tmp_path, classes=["cat", "dog"])


def test_yolo_fractions_are_of_the_frame_that_was_labelled(tmp_path):
    save_turned(tmp_path / "a.jpg", 6)
    for exif, line in ("stored", "0 0.25 0.3 0.3 0.4"), ("upright", "0 0.7 0.25 0.4 0.3"):
        image, target = yolo_folder(write(tmp_path, {"a.txt": line}), "", ["block"], exif)[0]
        assert target["boxes"][0].tolist() == pytest.approx(white_block(image))
    with pytest.raises(UserError, match="EXIF turn"):
        yolo_folder(tmp_path, "", ["block"])


def test_joined_datasets_match_classes_by_name(write_coco, config):
    first = write_coco(IMAGES, [box([1, 2, 3, 4], 90)], CATEGORIES)
    second = write_coco(IMAGES, [box([1, 2, 3, 4], 3)], {1: "emu", 3: "dog"}, "other")
    joined = DetectionTask.build_train_dataset(config("DATASETS.TRAIN", [first, second]))
    assert joined.classes == ["cat", "dog", "emu"] and not joined.category_ids
    assert named(joined, 0) == named(joined, 2) == [("dog", [1, 2, 4, 6])]
    assert torch.equal(joined.aspect_ratios, torch.full((4,), 2.0))
    assert index_of(joined).column("label_sets") == [{"dog"}, set(), {"dog"}, set()]


def test_the_fingerprint_follows_the_boxes(write_coco):
    entry = write_coco(IMAGES, [box([1, 2, 3, 4])], CATEGORIES)
    path, before = Path(entry["ARGS"]["annotations"]), read(entry).fingerprint
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2))
    assert read(entry).fingerprint == before
    assert read(write_coco(IMAGES, [box([1, 2, 3, 5])], CATEGORIES)).fingerprint != before


@pytest.mark.parametrize("name", ["bccd_trainval", "coco_2017_train", "nuclei_test"])
def test_a_missing_standard_dataset_says_where_to_get_it(config, tmp_path, name):
    with pytest.raises(UserError, match=r"https://.*DATASETS\.ROOT"):
        DetectionTask.build_train_dataset(config("DATASETS.TRAIN", name, "DATASETS.ROOT", tmp_path))


def test_a_bare_path_is_answered_with_the_readers(config, tmp_path):
    with pytest.raises(UserError, match="Name coco_json, voc_folder or yolo_folder"):
        DetectionTask.build_train_dataset(config("DATASETS.TRAIN", str(tmp_path)))


def test_ids_and_names_as_other_tools_write_them(write_coco):
    images, categories = [IMAGES[0] | {"id": 70.0}], {"3": " cafe\u0301\xa0cup"}
    dataset = read(write_coco(images, [box([1, 2, 3, 4], 3.0)], categories))
    assert dataset.category_ids == {"caf\xe9 cup": 3} and dataset[0][1]["image_id"] == 70
    with pytest.raises(UserError, match="has no name"):
        read(write_coco(images, [], {3: None}))
