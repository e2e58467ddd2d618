"""Formats that a plugin adds to `toolkit export`."""

import json

import pytest

from toolkit.cli import main
from toolkit.engine import load_task

PLUGIN = """
import json
from toolkit.engine import EXPORT_REGISTRY

@EXPORT_REGISTRY.register(name="test_lists")
def write_lists(task, path, /):
    path.mkdir()
    for name, weight in task.model.state_dict().items():
        (path / f"{name}.json").write_text(json.dumps(weight.tolist()))
"""


@pytest.fixture
def checkpoint(train):
    return train() / "model_final.pth"


def test_a_plugin_adds_a_format(checkpoint, tmp_path, capsys):
    (tmp_path / "lists_format.py").write_text(PLUGIN)
    command = ["export", str(checkpoint), "--plugin", str(tmp_path / "lists_format.py")]
    assert main([*command, "--format", "test_lists"]) == 0
    written = json.loads((checkpoint.parent / "model_final.test_lists/out.weight.json").read_text())
    assert written == load_task(checkpoint).model.out.weight.tolist()
    assert "difference" not in capsys.readouterr().out

    assert main([*command, "--format", "test_lists", "--output", str(checkpoint)]) == 2
    assert "which is an input" in capsys.readouterr().err
    assert main([*command, "--format", "onx"]) == 2
    assert "Did you mean onnx?" in capsys.readouterr().err
