"""Latents and prompt embeddings that another program stored."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

from toolkit.config import load_config
from toolkit.utils import UserError
from toolkit_video import VideoTask
from toolkit_video.stored import StoredLatents

WRITERS = {
    ".npy": lambda tensor, path: np.save(path, tensor),
    ".pt": torch.save,
    ".safetensors": lambda tensor, path: save_file({"x": tensor}, path),
}


@pytest.fixture(scope="module")
def cfg(base_folder):
    return load_config("video/sd15", ["VIDEO.BASE", str(base_folder)])


@pytest.fixture
def clips():
    """Unscaled latents in half precision. The second clip has only two frames."""
    videos = [(5 * torch.randn(frames, 4, 3, 5)).half() for frames in (4, 2, 6)]
    return {"video": videos, "prompt": list(torch.randn(3, 1, 12, 16))}


def write_files(folder, clips, suffix=".npy"):
    for column, tensors in clips.items():
        (folder / f"{column}s").mkdir(parents=True, exist_ok=True)
        for index, tensor in enumerate(tensors):
            WRITERS[suffix](tensor.clone(), folder / f"{column}s/{index}{suffix}")
    return folder


def check(dataset, clips):
    assert (len(dataset), dataset.image_size) == (2, [6, 10])
    starts, whole = set(), clips["video"][2].float() * 0.18215
    for _ in range(20):
        item = dataset[1]
        (start,) = [i for i in range(3) if torch.equal(item["latents"], whole[i : i + 4])]
        starts.add(start)
    assert starts == {0, 1, 2}
    assert_close(item["text"], clips["prompt"][2][0])


@pytest.mark.parametrize("suffix", WRITERS)
def test_files_give_scaled_runs_of_frames(cfg, clips, tmp_path, suffix, caplog):
    write_files(tmp_path / "data", clips, suffix)
    check(StoredLatents(cfg, tmp_path, 4), clips)
    assert [record.getMessage() for record in caplog.records] == [
        f"{tmp_path}: 1 left out as too short: 1"
    ]


@pytest.mark.parametrize("form", ["parquet", "saved"])
def test_hugging_face_datasets(cfg, clips, tmp_path, form, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    features = datasets.Features(
        video=datasets.Sequence(datasets.Array3D((4, 3, 5), "float32")),
        prompt=datasets.Array3D((1, 12, 16), "float32"),
    )
    columns = {name: [each.tolist() for each in column] for name, column in clips.items()}
    table, root = datasets.Dataset.from_dict(columns, features), tmp_path / "set"
    if form == "saved":
        datasets.DatasetDict(train=table.select([0]), test=table).save_to_disk(root)
    else:
        (root / "data").mkdir(parents=True)
        table.to_parquet(root / "data/test-00000-of-00001.parquet")
        table.select([0]).to_parquet(root / "data/train-00000-of-00001.parquet")
    check(StoredLatents(cfg, root, 4, split="test"), clips)
    cfg = load_config(
        "video/sd15", ["VIDEO.BASE", cfg.VIDEO.BASE, "VIDEO.FRAMES", 4, "DATASETS.TRAIN", root]
    )
    assert len(VideoTask.build_train_dataset(cfg)) == 1
    with pytest.raises(UserError, match=r"Name one in ARGS\.split"):
        VideoTask.build_dataset(cfg, cfg.DATASETS.TRAIN[0], "DATASETS.TEST")


def test_the_id_list_chooses_the_complete_clips(cfg, clips, tmp_path):
    whole = StoredLatents(cfg, write_files(tmp_path, clips), 2)
    (tmp_path / "prompts/1.npy").unlink()
    with pytest.raises(UserError, match=r"prompts has no file for 1 clips, such as 1"):
        StoredLatents(cfg, tmp_path, 2)
    (tmp_path / "id_list.json").write_text(json.dumps([2, "0"]), encoding="utf-8-sig")
    check(StoredLatents(cfg, tmp_path, 4), clips)
    assert StoredLatents(cfg, tmp_path, 2).fingerprint != whole.fingerprint


def test_latents_at_the_wrong_scale_are_noticed(cfg, clips, tmp_path, caplog):
    clips["video"] = [video * 0.18215 for video in clips["video"]]
    dataset = StoredLatents(cfg, write_files(tmp_path, clips), 2, scaled=True)
    assert_close(dataset[1]["latents"], clips["video"][1].float())
    with pytest.raises(UserError, match=r"Set ARGS\.scaled to true or false"):
        StoredLatents(cfg, tmp_path, 2)
    small = StoredLatents(cfg, tmp_path, 2, scaled=False)
    assert_close(small[1]["latents"], clips["video"][1].float() * 0.18215)
    assert not caplog.text


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("videos/2.npy", np.zeros((6, 4, 3, 3)), r"2 has a video of \(6, 4, 3, 3\).*\(4, 3, 5\)"),
        ("videos/0.npy", np.zeros((6, 3, 5, 4)), r"0 has a video of \(6, 3, 5, 4\)"),
        ("prompts/2.npy", np.zeros((1, 12, 24)), r"a prompt of \(1, 12, 16\)"),
        ("videos/2.npy", np.zeros((6, 4, 3, 5), np.uint8), "does not hold floats"),
        ("prompts/2.npy", np.array([{}]), r"holds Python objects.*videos/ID\.npy"),
    ],
)
def test_a_wrong_record_is_named_at_once(cfg, clips, tmp_path, file, content, message):
    np.save(write_files(tmp_path, clips) / file, content)
    with pytest.raises(UserError, match=message):
        StoredLatents(cfg, tmp_path, 2)


def test_a_wrong_folder_is_answered_with_the_layout(cfg, clips, tmp_path):
    for root in tmp_path, tmp_path / "x":
        with pytest.raises(UserError, match=r"not a folder of stored latents.*prompts/ID\.npy"):
            StoredLatents(cfg, root, 2)
    with pytest.raises(UserError, match=r"VIDEO\.FRAMES is 7.*has 6"):
        StoredLatents(cfg, write_files(tmp_path, clips), 7)
