"""`metrics.json` is cut back on resume by reading only its end."""

import json
import os
import types

import pytest

from toolkit.engine.writers.files import JsonWriter
from toolkit.runs import metrics


def lines(steps, end="\n"):
    return "".join(json.dumps({"iteration": step, "loss": 0.5}) + end for step in steps)


def resume(folder, first_step):
    writer = JsonWriter()
    writer.open(types.SimpleNamespace(output_dir=folder, steps_done=first_step), first_step)
    writer.write_row({"iteration": first_step, "loss": 0.5})
    writer.close()
    return [json.loads(line)["iteration"] for line in (folder / "metrics.json").open()]


@pytest.mark.parametrize(
    "text",
    [
        lines(range(5000)),
        lines(range(5000), "\r\n"),
        lines(range(10)).rstrip(),
        lines(range(10)) + '{"iteration": 10, "lo',
        lines(range(12)) + "\0" * 200_000,
    ],
    ids=["plain", "crlf", "no newline", "cut short", "zeros after a crash"],
)
def test_rows_from_the_first_step_on_are_dropped(text, tmp_path):
    (tmp_path / "metrics.json").write_bytes(text.encode())
    assert resume(tmp_path, 10) == list(range(11))


def test_resume_parses_only_the_rows_that_it_drops(tmp_path, monkeypatch):
    (tmp_path / "metrics.json").write_text(lines(range(20_000)))
    parsed = []
    counting = types.SimpleNamespace(
        dumps=json.dumps, loads=lambda line: parsed.append(line) or json.loads(line)
    )
    monkeypatch.setattr(metrics, "json", counting)
    assert resume(tmp_path, 19_990) == list(range(19_991))
    assert len(parsed) <= 12


def test_a_linked_copy_of_the_file_is_left_whole(tmp_path):
    (tmp_path / "copy.json").write_text(lines(range(9)))
    os.link(tmp_path / "copy.json", tmp_path / "metrics.json")
    assert resume(tmp_path, 3) == [0, 1, 2, 3]
    assert (tmp_path / "copy.json").read_text() == lines(range(9))
