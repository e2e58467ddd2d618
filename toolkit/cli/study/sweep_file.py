"""A sweep's description, from a `NAME.sweep.yaml` file, the command line, or both."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from toolkit.config.keys import Key, is_missing
from toolkit.config.loading import check_early
from toolkit.config.merging import names_in
from toolkit.config.overrides import pair_up
from toolkit.config.plugins import canonical
from toolkit.config.recipes import SWEEP_SUFFIX, all_recipes, bare_name, find_config
from toolkit.utils import Settings, UserError, did_you_mean, file_io, find_key
from toolkit.utils.errors import errors_in

from ..sections import as_mapping, read_sections
from .names import trial_name
from .space import Axis, Setting, Space, parse_axis


@dataclass(kw_only=True)
class Sweep(Space):
    """A config, the overrides that all trials share, and the settings in which the trials differ.

    Attributes:
        name: The name of the sweep file, or empty if there is none.
    """

    config: Path
    name: str = ""
    fixed: Setting = field(default_factory=dict)
    plugins: Sequence[str] = ()

    def override(self, words: Sequence[str]) -> None:
        """Apply `KEY VALUE` and `KEY A,B` words. They replace what the file gives for the key."""
        for key, text in pair_up(words):
            axis = [text] if key.upper() == "OUTPUT_DIR" else parse_axis(text, key)
            is_varied = any(find_key(each, key) for each in [self.grid, *self.cases])
            if is_varied or not isinstance(axis, list) or len(axis) > 1:
                # Even a single value is then part of the trials' names.
                self.grid[find_key(self.grid, key) or key] = axis
            else:
                self.fix(key, axis[0], Path())

    def fix(self, key: str, value: object, folder: Path) -> None:
        """Set a key for all trials. The paths of plugins start at `folder`."""
        if key.upper() == "PLUGINS":
            self.plugins = [*self.plugins, *(canonical(n, folder) for n in names_in(value, key))]
        else:
            self.fixed.pop(find_key(self.fixed, key) or key, None)
            self.fixed[key] = value

    def check_early(self) -> None:
        """Refuse a mistyped key before torch is imported, as `toolkit train` does.

        Trials that set the same keys are checked only once. `build_trials` checks them all later.
        """
        for setting in {tuple(each): each for each in reversed(self.settings())}.values():
            with naming_trial(setting):
                words = ["PLUGINS", self.plugins, *as_overrides(self.fixed, setting)]
                check_early(self.config, words)


def as_overrides(*layers: Setting) -> list[object]:
    """Return settings as the `[KEY, VALUE, ...]` list that `merge_from_list` takes."""
    words: list[object] = []
    for layer in layers:
        for key, value in layer.items():
            # Put back the quotes of an argument, which has no declared type to keep it text. An
            # unquoted scalar has the class `Plain`.
            is_argument = ".ARGS." in key.upper() and not key.upper().endswith(".NAME")
            is_quoted = is_argument and type(value) is str
            words += [key, json.dumps(value, ensure_ascii=False) if is_quoted else value]
    return words


@contextmanager
def naming_trial(setting: Setting) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"Trial {trial_name(setting)}: {error}\nNo trial was started.") from None


def load_sweep(name: str) -> Sweep:
    """Load a sweep file or a plain config, by its path or by its name in `toolkit list`."""
    path = file_io.local_path(name)
    shipped = all_recipes(sweeps=True)
    if path.is_file():
        if path.name.lower().endswith((SWEEP_SUFFIX, ".sweep.yml")):
            return read_sweep_file(path.resolve())
    elif known := find_key(shipped, bare_name(name).removesuffix(".sweep")):
        return read_sweep_file(shipped[known], known)
    try:
        return Sweep(config=find_config(name))
    except UserError as error:
        hint = did_you_mean(name, shipped)
        raise UserError(f"{error}\nNor is there such a sweep file. {hint}".rstrip()) from None


def read_sweep_file(path: Path, name: str = "") -> Sweep:
    sections = read_sections(path, ["CONFIG", "SET", "GRID", "CASES", "DRAWS", "DRAW_SEED"])
    count = Key(int, minimum=0)
    cases = sections.get("CASES", [])
    with errors_in(path):
        if "CONFIG" not in sections:
            raise UserError("CONFIG is missing. Give a config's path, or a recipe's name.")
        if not isinstance(cases, list):
            raise UserError("CASES should be a list, with one `- {KEY: value, ...}` for each case.")
        sweep = Sweep(
            config=find_config(Key(str).convert(sections["CONFIG"], "CONFIG"), path.parent),
            name=name or Path(path.stem).stem,
            cases=[as_mapping(case, f"CASES.{index}") for index, case in enumerate(cases)],
            draws=count.convert(sections.get("DRAWS", 0), "DRAWS"),
            draw_seed=count.convert(sections.get("DRAW_SEED", 0), "DRAW_SEED"),
        )
        _add_axes(sweep.grid, as_mapping(sections.get("GRID", {}), "GRID"))
        for key, value in as_mapping(sections.get("SET", {}), "SET").items():
            sweep.fix(key, value, path.parent)
    return sweep


def _add_axes(grid: dict[str, Axis], tree: Settings, prefix: str = "") -> None:
    """Add the axes of `GRID` by dotted key. Keys may also be nested, as they are in a config."""
    for name, value in tree.items():
        key = prefix + name
        if is_missing(value) or value in ([], {}):
            raise UserError(f"GRID: {key} has no values. Write {key}: [A, B].")
        if find_key(grid, key):
            raise UserError(f"GRID: {key} is given twice; join the two into one.")
        if isinstance(value, dict):
            _add_axes(grid, value, f"{key}.")
        else:
            grid[key] = value if isinstance(value, list) else parse_axis(value, key)
