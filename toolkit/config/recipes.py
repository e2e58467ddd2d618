"""Finding a config by name among the shipped recipes and those of installed plugins."""

import importlib.util
import re
from itertools import takewhile
from pathlib import Path

from toolkit.utils import StrPath, UserError, did_you_mean, file_io, find_key

from .plugins import installed_plugins

SWEEP_SUFFIX = ".sweep.yaml"

_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!\bal\.)(?<!\be\.g\.)(?<!\bi\.e\.)(?<!\bvs\.)\s")


def _recipe_folder(module: str) -> Path | None:
    """Find the `configs` folder in a package, or beside it in a checkout, without importing it."""
    package, *inner = module.split(".")
    spec = importlib.util.find_spec(package)
    if spec is None or not spec.submodule_search_locations:
        return None
    top = Path(spec.submodule_search_locations[0])
    parents = [top.joinpath(*inner), top]
    if top.with_name("pyproject.toml").exists() or top.with_name("README.md").exists():
        parents.append(top.parent)
    return next((folder.resolve() for parent in parents for folder in parent.glob("configs")), None)


def all_recipes(sweeps: bool = False) -> dict[str, Path]:
    """Return every recipe's path by its name: `quickstart`, `cifar10/wrn` or `PLUGIN/NAME`.

    With `sweeps`, return the sweep files instead.
    """
    recipes: dict[str, Path] = {}
    for plugin, module in ({"": "toolkit"} | installed_plugins()).items():
        if folder := _recipe_folder(module):
            for path in sorted(folder.rglob("*.yaml")):
                if path.name.endswith(SWEEP_SUFFIX) == sweeps:
                    recipes.setdefault(bare_name(str(plugin / path.relative_to(folder))), path)
    return recipes


def bare_name(name: str) -> str:
    """Return the name of a recipe or a shipped sweep, which may be written as its path."""
    return re.sub(r"^configs/|(\.sweep)?\.yaml$", "", name)


def describe_recipe(path: Path) -> tuple[str, str]:
    """Return what a recipe trains and its measured result, from the comment that opens its file.

    The first is the comment's first sentence. The second is the rest of the comment's line that
    starts with `# Result: `. Either is empty if the comment does not have it.
    """
    lines = path.read_text("utf-8-sig", errors="replace").lstrip().splitlines()
    opening = takewhile(lambda line: line.startswith("#"), lines)
    comment = "\n".join(re.sub("^#+ ?", "", line).rstrip() for line in opening)
    # An empty line, an indented example or the result also ends a sentence that has no full stop.
    prose = re.split(r"(?m)^(?:$| |Result: )", comment)[0].replace("\n", " ")
    result = re.search(r"(?m)^Result: (.*)", comment)
    return _SENTENCE_END.split(prose)[0].strip(), result[1] if result else ""


def recipe_name(path: Path) -> str:
    return next((name for name, known in all_recipes().items() if known == path), path.stem)


def find_config(name: StrPath, folder: Path = Path()) -> Path:
    """Return the real path of the config `name`: a file relative to `folder`, or else a recipe."""
    path = (folder / file_io.local_path(name)).absolute()
    if path.suffix.lower() == ".py":
        raise UserError(f"{name} is Python, but a config is YAML. Name code in its PLUGINS.")
    if path.exists() and not path.is_dir():
        return path.resolve()
    recipes = all_recipes()
    wanted = bare_name(str(name))
    if known := find_key(recipes, wanted):
        return recipes[known]
    saved = path / "config.yaml"
    if saved.is_file():  # This is a run's folder.
        return saved.resolve()
    if path.is_dir():
        raise UserError(f"{path} is a folder. Give a YAML file, or the folder of a run.")
    hint = did_you_mean(wanted, recipes, 0) or "`toolkit list recipes` shows the recipes."
    raise UserError(f"There is no config file {path}, and no recipe named '{name}'. {hint}")
