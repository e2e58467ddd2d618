import dataclasses
import hashlib
import types

import numpy as np
import pytest
import torch
from PIL import Image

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


@dataclasses.dataclass
class Sample:
    content: object


@pytest.mark.parametrize(
    "wrap",
    [
        lambda array: (torch.from_numpy(array), 3),
        lambda array: {"rows": [array]},
        lambda array: Sample(torch.from_numpy(array)),
        lambda array: types.SimpleNamespace(content=array),
        Image.fromarray,
    ],
)
def test_every_value_of_a_nested_sample_counts(wrap):
    first, second = (np.zeros((100, 100), np.uint8) for _ in range(2))
    assert digest(wrap(first)) == digest(wrap(second))
    second[50, 50] = 1
    assert digest(wrap(first)) != digest(wrap(second))


def test_a_result_of_other_code_is_not_used(tmp_path):
    def result(value, probe):
        return cached("a", lambda: {"x": torch.tensor(value)}, tmp_path, torch.tensor(probe))["x"]

    probes = [[1.0, 2.0], [1.001, 2.0], [2.0, 1.0], [2.0]]
    assert [result(*pair) for pair in enumerate(probes)] == [0, 0, 2, 3]
