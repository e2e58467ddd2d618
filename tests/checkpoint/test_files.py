import collections
import functools
import hashlib
import http.server
import os
import random
import resource
import signal
import threading
from unittest import mock

import numpy as np
import pytest
import torch
from iopath.common.file_io import PathHandler
from torch import nn

from toolkit.checkpoint import load_weights, read_checkpoint
from toolkit.checkpoint.archive import write_archive
from toolkit.checkpoint.checkpointer import Checkpointer
from toolkit.checkpoint.snapshot import snapshot
from toolkit.testing.compare import differences
from toolkit.utils import UserError
from toolkit.utils.errors import RunError
from toolkit.utils.file_io import PathManager


def net(classes=3, width=4):
    layers = {
        "body": nn.Linear(2, width),
        "norm": nn.BatchNorm1d(width),
        "out": nn.Linear(width, classes),
    }
    return nn.Sequential(collections.OrderedDict(layers))


def test_no_flipped_bit_or_cut_goes_unnoticed(tmp_path):
    path, state = tmp_path / "c.pth", {"model": net().state_dict()}
    write_archive(path, state)
    assert not list(differences(torch.load(path, weights_only=True), state))
    whole, rng = path.read_bytes(), random.Random(0)
    for position in [*rng.sample(range(len(whole)), 150), *range(len(whole) - 30, len(whole))]:
        flipped = bytearray(whole)
        flipped[position] ^= 1 << rng.randrange(8)
        for data in (flipped, whole[:position]):
            path.write_bytes(data)
            try:
                loaded = read_checkpoint(path)
            except UserError:
                continue
            assert position >= len(whole) - 24  # only the checksum's own label was hit
            assert not list(differences(loaded, state))


def test_loading_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    torch.save({"model": Trap()}, tmp_path / "c.pth")
    with pytest.raises(UserError, match="could run code"):
        read_checkpoint(tmp_path / "c.pth")
    assert not (tmp_path / "sprung").exists()


def test_a_newer_format_is_refused(tmp_path):
    write_archive(tmp_path / "c.pth", {"format_version": 99})
    with pytest.raises(UserError, match="Upgrade"):
        read_checkpoint(tmp_path / "c.pth")


@pytest.mark.parametrize("background", [False, True])
def test_a_full_disk_leaves_older_files_whole(tmp_path, background):
    saved = []
    checkpointer = Checkpointer(tmp_path, keep_last=1, sharded=False, on_saved=saved.append)
    checkpointer.save({"iteration": 1}, ["model_best.pth", "model_0000001.pth"])
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, limits[1]))
    try:
        with pytest.raises(RunError, match=r"Cannot write .*model_best.pth"):
            state = {"iteration": 2, "x": torch.zeros(10**6)}
            checkpointer.save(state, ["model_best.pth", "model_0000002.pth"], background)
            checkpointer.wait()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert set(saved) == {2}


def test_a_snapshot_is_cut_off_from_training_and_keeps_ties():
    weight = torch.ones(3)
    copy = snapshot({"a": weight, "b": [weight.detach()], "counter": collections.Counter("aa")})
    weight += 1
    assert (
        copy["a"].tolist() == [1, 1, 1] and copy["a"] is copy["b"][0] and copy["counter"]["a"] == 2
    )


@pytest.mark.parametrize(
    "value", [np.float64(1), collections.deque(), collections.defaultdict(int)]
)
def test_state_that_would_not_load_is_named(value):
    with pytest.raises(UserError, match=r"hooks.Mine.seen\[0\] is a"):
        snapshot({"hooks": {"Mine": {"seen": [value]}}})


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod."])
def test_bare_state_dicts_load_with_wrapper_prefixes(tmp_path, prefix):
    source, target = net(), net()
    torch.save(
        {prefix + name: value for name, value in source.state_dict().items()}, tmp_path / "w"
    )
    load_weights(target, tmp_path / "w")
    torch.testing.assert_close(target.state_dict(), source.state_dict())


def test_raw_or_averaged_weights_into_a_submodule(tmp_path):
    raw, averaged, target = nn.Linear(2, 4), nn.Linear(2, 4), net()
    torch.save({"model": raw.state_dict(), "ema": averaged.state_dict()}, tmp_path / "w")
    for kind, source in (("raw", raw), ("auto", averaged)):
        load_weights(target, tmp_path / "w", kind, into="body")
        assert torch.equal(target.body.weight, source.weight)
    with pytest.raises(UserError, match="Did you mean body"):
        load_weights(target, tmp_path / "w", into="bod")


def test_only_the_head_may_be_new(tmp_path, caplog):
    caplog.set_level("INFO")
    source, target = net(), net(classes=5)
    torch.save(source.state_dict(), tmp_path / "w")
    with pytest.raises(UserError, match=r"out.weight is \(3, 4\), not \(5, 4\)"):
        load_weights(target, tmp_path / "w")
    load_weights(target, tmp_path / "w", allow_new_head=True)
    assert torch.equal(target.body.weight, source.body.weight) and "New head" in caplog.text
    for other in (net(width=8), nn.Linear(2, 2)):
        with pytest.raises(UserError, match="do not fit"):
            load_weights(other, tmp_path / "w", allow_new_head=True)


def test_urls_are_cached_by_their_whole_address(tmp_path, monkeypatch):
    monkeypatch.setenv("TOOLKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    urls = []
    for number in (1, 2):
        write_archive(tmp_path / str(number) / "w.pth", {"number": number})
        handler = functools.partial(
            http.server.SimpleHTTPRequestHandler, directory=tmp_path / str(number)
        )
        with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            urls.append(f"http://127.0.0.1:{server.server_port}/w.pth")
            assert read_checkpoint(urls[-1]) == {"number": number}
            with pytest.raises(UserError, match=r"Cannot download .*404"):
                read_checkpoint(urls[-1] + "x")
            served = (tmp_path / str(number) / "w.pth").read_bytes()
            right = f"{urls[-1]}#sha256={hashlib.sha256(served).hexdigest()}"
            assert read_checkpoint(right) == {"number": number}
            with pytest.raises(UserError, match="has the checksum"):
                read_checkpoint(f"{urls[-1]}#md5=00")
            nearly_full = mock.Mock(free=len(served))
            with (
                mock.patch("shutil.disk_usage", return_value=nearly_full),
                pytest.raises(UserError, match="larger than the"),
            ):
                read_checkpoint(f"{urls[-1]}?again")
            server.shutdown()
    assert [read_checkpoint(url)["number"] for url in urls] == [1, 2]


def test_a_plugin_can_add_a_scheme(tmp_path):
    class Shelf(PathHandler):
        def _get_supported_prefixes(self):
            return ["shelf://"]

        def _get_local_path(self, path, **kwargs):
            return str(tmp_path / path.removeprefix("shelf://"))

    write_archive(tmp_path / "w.pth", {"x": 1})
    with pytest.raises(UserError, match="no handler"):
        read_checkpoint("shelf://w.pth")
    PathManager.register_handler(Shelf())
    assert read_checkpoint("shelf://w.pth") == {"x": 1}
