"""A checkpoint that is opened lazily gives the values of one that is read whole."""

import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from toolkit.checkpoint import read_checkpoint
from toolkit.checkpoint.archive import write_archive
from toolkit.checkpoint.files import open_checkpoint
from toolkit.checkpoint.lazy import LazyTensor, read_all
from toolkit.testing.compare import differences
from toolkit.utils import UserError

FIXTURES = Path(__file__).parents[1] / "fixtures"


def assorted():
    grid = torch.arange(120.0).view(5, 4, 3, 2)
    return {
        "plain": grid,
        "strided": grid[1:, ::2].transpose(0, 2),
        "channels_last": grid.contiguous(memory_format=torch.channels_last),
        "narrow": grid.bfloat16(),
        "flags": grid > 7,
        "empty": grid[:0],
        "scalar": torch.tensor(3),
    }


def assert_same_rows(lazy, whole):
    assert not list(differences(read_all(lazy), whole))
    for name in (name for name, tensor in whole.items() if tensor.ndim):
        for rows in (slice(0, 1), slice(1, 3), slice(2, 99), slice(99, 99)):
            if isinstance(lazy[name], LazyTensor):
                assert torch.equal(lazy[name].read(rows), whole[name][rows]), name


@pytest.mark.parametrize("name", ["w.pth", "w.safetensors"])
def test_any_rows_of_any_layout(tmp_path, name):
    state, path = assorted(), tmp_path / name
    if name == "w.pth":
        torch.save(state, path)
    else:
        save_file({key: value.contiguous().clone() for key, value in state.items()}, path)
    lazy = open_checkpoint(path)
    assert {type(value) for value in lazy.values()} == {LazyTensor}
    assert_same_rows(lazy, state)


@pytest.mark.parametrize("folder", ["format_1_sharded", "format_2"])
def test_any_rows_of_stored_shards(folder):
    path = FIXTURES / folder / "interrupted" / "model_0000005.pth"
    lazy = open_checkpoint(path)
    assert type(lazy["trainer"]["ranks"][0]["rng"]["torch"]) is torch.Tensor
    assert_same_rows(lazy["model"], read_checkpoint(path)["model"])


def test_an_open_file_is_not_mixed_with_its_successor(tmp_path):
    write_archive(tmp_path / "w.pth", {"x": torch.ones(3)})
    lazy = open_checkpoint(tmp_path / "w.pth")
    write_archive(tmp_path / "w.pth", {"x": torch.zeros(3)})
    assert lazy["x"].tolist() == [1, 1, 1]


@pytest.mark.parametrize("kind", ["legacy", "sparse", "compressed"])
def test_a_file_that_cannot_stream_is_read_whole_and_says_so(tmp_path, caplog, kind):
    path, value = tmp_path / "w.pth", torch.eye(3).to_sparse() if kind == "sparse" else torch.eye(3)
    torch.save({"x": value}, path, _use_new_zipfile_serialization=kind != "legacy")
    if kind == "compressed":
        with zipfile.ZipFile(path) as archive:
            parts = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in parts.items():
                archive.writestr(name, data)
    assert torch.equal(open_checkpoint(path)["x"].to_dense(), torch.eye(3))
    assert "all of it is in memory" in caplog.text


def test_a_lazy_load_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    torch.save({"model": Trap()}, tmp_path / "c.pth")
    with pytest.raises(UserError):
        open_checkpoint(tmp_path / "c.pth")
    assert not (tmp_path / "sprung").exists()
