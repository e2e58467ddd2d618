"""What `toolkit list` says about each recipe: what it trains, and its measured result."""

import re
from pathlib import Path

import pytest

from toolkit.cli import main
from toolkit.config.recipes import describe_recipe

ROOT = Path(__file__).parents[2]
FILES = sorted([*ROOT.glob("configs/**/*.yaml"), *ROOT.glob("projects/*/configs/**/*.yaml")])
NUMBER = r"\d+(?:[.,]\d+)*"


@pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(ROOT)))
def test_a_recipe_has_a_description_and_only_documented_figures(path):
    summary, result = describe_recipe(path)
    assert summary.endswith(".") and 20 <= len(summary) <= 110
    assert path.read_text("utf-8").count("Result:") == bool(result)
    text = (ROOT / "docs" / "results.md").read_text("utf-8")
    assert set(re.findall(NUMBER, result)) <= set(re.findall(NUMBER, text))
    assert not result or path.stem in text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "# A net, at rate\n# 0.1. More.\n# Result: 9.5%\nSEED: 1",
            ("A net, at rate 0.1.", "9.5%"),
        ),
        ("# The net of He et al. (2015). More.", ("The net of He et al. (2015).", "")),
        ("\ufeff\n# No full stop\n# Result: good\n", ("No full stop", "good")),
        ("# No full stop\n#   toolkit train\n", ("No full stop", "")),
        ("SEED: 1\n# Not the opening comment.\n# Result: none", ("", "")),
        ("", ("", "")),
    ],
)
def test_the_opening_comment_is_read(tmp_path, text, expected):
    (tmp_path / "mine.yaml").write_text(text, "utf-8")
    assert describe_recipe(tmp_path / "mine.yaml") == expected


def test_list_shows_descriptions_and_results(capsys):
    assert main(["list", "recipes"]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    summary, result = describe_recipe(ROOT / "configs/quickstart.yaml")
    assert result and f"quickstart {summary} Result: {result}" in shown
