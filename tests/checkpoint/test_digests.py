import hashlib

import numpy as np
import pytest
import torch

from toolkit.utils import cached, comm, digest, file_digest


def test_a_digest_is_the_sha256_that_stored_runs_hold(tmp_path):
    tensor = torch.arange(6, dtype=torch.int16).view(2, 3).T
    text = b"torch.int16(3, 2)" + np.array([0, 3, 1, 4, 2, 5], "<i2").tobytes() + b"['caf\\xe9']7"
    assert digest(tensor, ["café"], 7) == hashlib.sha256(text).hexdigest()[:32]
    (tmp_path / "file").write_bytes(text)
    assert file_digest(tmp_path / "file") == hashlib.sha256(text).hexdigest()


@pytest.mark.parametrize("dtype", ["float32", "U8", object])
def test_every_value_of_a_long_array_counts(dtype):
    first, second = (np.zeros(5000).astype(dtype) for _ in range(2))
    assert digest(first) == digest(second) != digest(first.reshape(50, 100))
    second[2500] = 1
    assert digest(first) != digest(second)


def test_a_result_is_computed_once_and_again_if_its_file_is_damaged(tmp_path):
    calls = []

    def compute():
        calls.append(1)
        return {"rows": torch.arange(4000.0)}

    def rows(key):
        return cached(key, compute, tmp_path)["rows"].tolist()

    assert rows("a") == rows("a") == list(range(4000)) and len(calls) == 1
    content = bytearray((tmp_path / "a.npz").read_bytes())
    content[8000] ^= 1
    (tmp_path / "a.npz").write_bytes(content)
    assert rows("a") == rows("a") == list(range(4000)) and len(calls) == 2
    assert rows("b") and len(calls) == 3
    assert len(cached("c", compute, tmp_path / "a.npz" / "unwritable")["rows"]) == 4000


def test_outputs_are_joined_in_order():
    doubled, signs = comm.gather_outputs(lambda x: (2 * x, x > 2), torch.arange(5).split(2))
    assert doubled.tolist() == [0, 2, 4, 6, 8] and signs.tolist() == [0, 0, 0, 1, 1]
