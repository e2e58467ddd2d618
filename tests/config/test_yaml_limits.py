"""Every reader of YAML refuses a small file that would expand to a large value."""

import json
import time

import pytest

from toolkit.cli.sections import read_sections
from toolkit.cli.study.runs import read_run
from toolkit.cli.study.sweep_file import read_sweep_file
from toolkit.config import get_cfg, load_config, yaml_text
from toolkit.runs import RunFolder
from toolkit.utils import UserError


def doubling(first, form, levels=40, prefix=""):
    steps = (f"&{prefix}{n + 1} " + form.format(f"*{prefix}{n}") for n in range(levels))
    return f"[&{prefix}0 {first}, {', '.join(steps)}]"


BOMBS = {
    "one long string": f"[&a {'x' * 100_000}{', *a' * 16_000}]",
    "one long key": f"[&a {{? {'x' * 100_000} : 1}}{', *a' * 5000}]",
    "empty strings": f"[&a ''{',*a' * 80_000}]",
    "lists": doubling("x", "[{0}, {0}]"),
    "mappings": doubling("{a: 1}", "{{a: {0}, b: {0}}}"),
    "merges": doubling("{a: 1}", "{{<<: [{0}, {0}]}}"),
    "itself": "&a [*a]",
    "many sections": "0\n"
    + "\n".join(f"K{n}: {doubling('x', '[{0}, {0}]', 12, f'k{n}_')}" for n in range(150)),
}
READERS = {
    "config": load_config,
    "sweep": read_sweep_file,
    "site": lambda path: read_sections(path, ["SEED"]),
    "resume": lambda path: RunFolder(path.parent).config(),
    "compare": lambda path: read_run(path.parent),
    "override": lambda path: get_cfg().merge_from_list(
        ["MODEL.ARGS", "{" + path.read_text().strip().replace("\n", ",") + "}"]
    ),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("bomb", BOMBS)
def test_a_bomb_is_refused_in_a_second(bomb, reader, tmp_path):
    (path := tmp_path / "config.yaml").write_text(f"SEED: {BOMBS[bomb]}\n")
    started = time.process_time()
    with pytest.raises(UserError, match=r"limit of|no anchor") as refusal:
        READERS[reader](path)
    assert time.process_time() - started < 1 and len(str(refusal.value)) < 400


def test_aliases_within_the_limits_work():
    tree = yaml_text.parse("a: &x {b: '1', c: 2}\nd: {<<: *x, c: 3}", "text")
    assert json.dumps(tree["d"]) == '{"b": "1", "c": "3"}'
    assert [isinstance(value, yaml_text.Plain) for value in tree["d"].values()] == [False, True]


@pytest.mark.parametrize("reader", ["config", "compare"])
def test_deep_nesting_is_refused(reader, tmp_path):
    (path := tmp_path / "config.yaml").write_text("SEED: " + "[" * 100_000 + "]" * 100_000)
    with pytest.raises(UserError, match=r"nested deeper|nesting depth"):
        READERS[reader](path)
