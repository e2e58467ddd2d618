"""A sweep's description, from a `NAME.sweep.yaml` file, the command line, or both."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from toolkit.cli.sections import as_mapping, read_sections
from toolkit.config import plugins
from toolkit.config.keys import Key, find_key, is_missing
from toolkit.config.loading import check_early
from toolkit.config.overrides import pair_up
from toolkit.config.recipes import SWEEP_SUFFIX, all_recipes, find_config
from toolkit.config.yaml_text import Plain
from toolkit.utils import UserError, did_you_mean
from toolkit.utils.errors import errors_in
from toolkit.utils.file_io import local_path

from .names import trial_name
from .space import Axis, Setting, Space, parse_axis

_SECTIONS = ("CONFIG", "SET", "GRID", "CASES", "DRAWS", "DRAW_SEED")
_COUNT = Key(int, minimum=0)


@dataclasses.dataclass
class Sweep:
    """A config, the overrides that all trials share, and the settings in which the trials differ.

    Attributes:
        name: The name of the sweep file, or empty if there is none.
    """

    config: Path
    name: str = ""
    fixed: Setting = dataclasses.field(default_factory=dict)
    space: Space = dataclasses.field(default_factory=Space)

    def override(self, words: Sequence[str]) -> None:
        """Apply `KEY VALUE` and `KEY A,B` words. They replace what the file gives for the key."""
        grid = self.space.grid
        for key, text in pair_up(words):
            axis = [text] if key.upper() == "OUTPUT_DIR" else parse_axis(text, key)
            in_cases = any(find_key(case, key) for case in self.space.cases)
            if not isinstance(axis, list) or len(axis) > 1 or find_key(grid, key) or in_cases:
                grid[find_key(grid, key) or key] = axis  # even a single value is in trials' names
            elif key.upper() == "PLUGINS":
                self.add_plugins(axis[0], Path.cwd())
            else:
                self.fixed.pop(find_key(self.fixed, key) or key, None)
                self.fixed[key] = axis[0]

    def add_plugins(self, value: Any, folder: Path) -> None:
        names = Key(str, many=True).convert(value, "PLUGINS")
        self.fixed.setdefault("PLUGINS", []).extend(plugins.canonical(n, folder) for n in names)

    def check_early(self, settings: Sequence[Setting]) -> None:
        """Refuse a mistyped key before torch is imported, as `toolkit train` does.

        Trials that set the same keys are checked only once. `build_trials` checks them all later.
        """
        check_early(self.config, ["PLUGINS", self.fixed.get("PLUGINS", [])])
        for setting in {tuple(each): each for each in reversed(settings)}.values():
            try:
                check_early(self.config, as_overrides(self.fixed, setting))
            except UserError as error:
                raise trial_error(setting, error) from None


def as_overrides(*layers: Setting) -> list[Any]:
    """Return settings as the `[KEY, VALUE, ...]` list that `merge_from_list` takes."""
    pairs = [(key, _as_override(key, value)) for layer in layers for key, value in layer.items()]
    return [word for pair in pairs for word in pair]


def _as_override(key: str, value: Any) -> Any:
    """Put back the quotes of a quoted argument, which has no declared type to keep it text."""
    *sections, last = key.upper().split(".")
    was_quoted = isinstance(value, str) and not isinstance(value, Plain)
    is_argument = "ARGS" in sections and last != "NAME"
    return json.dumps(value, ensure_ascii=False) if was_quoted and is_argument else value


def trial_error(setting: Setting, error: UserError) -> UserError:
    return UserError(f"Trial {trial_name(setting)}: {error}\nNo trial was started.")


def load_sweep(name: str) -> Sweep:
    """Load a sweep file or a plain config, by its path or by its name in `toolkit list`."""
    path = local_path(name)
    if path.is_file():
        is_sweep = path.name.lower().endswith((SWEEP_SUFFIX, ".sweep.yml"))
        return read_sweep_file(path.resolve()) if is_sweep else Sweep(path.resolve())
    shipped = all_recipes(sweeps=True)
    wanted = name.lower().removeprefix("configs/").removesuffix(".yaml").removesuffix(".sweep")
    for known, path in shipped.items():
        if known.lower() == wanted:
            return dataclasses.replace(read_sweep_file(path), name=known)
    try:
        return Sweep(find_config(name, Path.cwd()))
    except UserError as error:
        hint = did_you_mean(wanted, shipped)
        raise UserError(f"{error}\nNor is there such a sweep file. {hint}".rstrip()) from None


def read_sweep_file(path: Path) -> Sweep:
    sections = read_sections(path, _SECTIONS)
    with errors_in(path):
        if "CONFIG" not in sections:
            raise UserError("CONFIG is missing. Give a config's path, or a recipe's name.")
        config = find_config(Key(str).convert(sections["CONFIG"], "CONFIG"), path.parent)
        cases = sections.get("CASES", [])
        if not isinstance(cases, list):
            raise UserError("CASES should be a list, with one `- {KEY: value, ...}` for each case.")
        space = Space(
            _grid(as_mapping(sections.get("GRID", {}), "GRID")),
            [as_mapping(case, f"CASES.{index}") for index, case in enumerate(cases)],
            _COUNT.convert(sections.get("DRAWS", 0), "DRAWS"),
            _COUNT.convert(sections.get("DRAW_SEED", 0), "DRAW_SEED"),
        )
        fixed = dict(as_mapping(sections.get("SET", {}), "SET"))
        sweep = Sweep(config, Path(path.stem).stem, fixed, space)
        if written := find_key(fixed, "PLUGINS"):
            sweep.add_plugins(fixed.pop(written), path.parent)
    return sweep


def _grid(tree: dict[str, Any], prefix: str = "") -> dict[str, Axis]:
    """Return the grid's axes by dotted key. Keys may also be nested, as they are in a config."""
    grid: dict[str, Axis] = {}
    for name, value in tree.items():
        key = prefix + name
        if is_missing(value) or value in ([], {}):
            raise UserError(f"GRID: {key} has no values. Write {key}: [A, B].")
        if isinstance(value, dict):
            axes = _grid(value, f"{key}.")
        elif isinstance(value, list):
            axes = {key: value}
        else:
            axes = {key: parse_axis(value, key)}
        for key in axes:
            if find_key(grid, key):
                raise UserError(f"GRID: {key} is given twice; join the two into one.")
        grid |= axes
    return grid
