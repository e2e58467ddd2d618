"""Finding a config by name among the shipped recipes and those of installed plugins."""

import importlib.util
import itertools
import re
from pathlib import Path

from toolkit.utils import UserError, did_you_mean
from toolkit.utils.file_io import local_path

from .plugins import installed_plugins

SWEEP_SUFFIX = ".sweep.yaml"

_RESULT = "Result: "
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!\bal\.)(?<!\be\.g\.)(?<!\bi\.e\.)(?<!\bvs\.)\s")


def _recipe_folder(module: str) -> Path | None:
    """Find the `configs` folder in a package, or beside it in a checkout, without importing it."""
    spec = importlib.util.find_spec(module.partition(".")[0])
    if spec is None or not spec.submodule_search_locations:
        return None
    top = Path(next(iter(spec.submodule_search_locations)))
    folders = [top.joinpath(*module.split(".")[1:], "configs"), top / "configs"]
    if (top.parent / "pyproject.toml").exists() or (top.parent / "README.md").exists():
        folders.append(top.parent / "configs")
    return next((folder.resolve() for folder in folders if folder.is_dir()), None)


def all_recipes(sweeps: bool = False) -> dict[str, Path]:
    """Return every recipe's path by its name: `quickstart`, `cifar10/wrn` or `PLUGIN/NAME`.

    With `sweeps`, return the sweep files instead.
    """
    owners = {"": "toolkit"} | {f"{name}/": module for name, module in installed_plugins().items()}
    recipes: dict[str, Path] = {}
    for prefix, module in owners.items():
        folder = _recipe_folder(module)
        if folder is not None:
            for path in sorted(folder.rglob("*.yaml")):
                if path.name.endswith(SWEEP_SUFFIX) == sweeps:
                    name = str(path.relative_to(folder)).removesuffix(SWEEP_SUFFIX)
                    recipes.setdefault(prefix + name.removesuffix(".yaml"), path)
    return recipes


def describe_recipe(path: Path) -> tuple[str, str]:
    """Return what a recipe trains and its measured result, from the comment that opens its file.

    The first is the comment's first sentence. The second is the rest of the comment's line that
    starts with `# Result: `. Either is empty if the comment does not have it.
    """
    lines = path.read_text("utf-8-sig", errors="replace").lstrip().splitlines()
    opening = itertools.takewhile(lambda line: line.startswith("#"), lines)
    comment = [line.lstrip("#").removeprefix(" ").rstrip() for line in opening]
    result = next((line.removeprefix(_RESULT) for line in comment if line.startswith(_RESULT)), "")
    # An empty line, an indented example or the result also ends a sentence that has no full stop.
    prose = itertools.takewhile(lambda line: line and not line.startswith((" ", _RESULT)), comment)
    return _SENTENCE_END.split(" ".join(prose))[0], result


def recipe_name(path: Path) -> str:
    return next((name for name, known in all_recipes().items() if known == path), path.stem)


def find_config(name: str, folder: Path) -> Path:
    """Return the real path of the config `name`: a file relative to `folder`, or else a recipe."""
    path = folder / local_path(name)
    if path.suffix.lower() == ".py":
        raise UserError(f"{name} is Python, but a config is YAML. Name code in its PLUGINS.")
    if path.exists() and not path.is_dir():
        return path.resolve()
    recipes = all_recipes()
    wanted = name.lower().removeprefix("configs/").removesuffix(".yaml")
    matches = [known for known in recipes if known.lower() == wanted]
    if not matches and not path.suffix:
        matches = [known for known in recipes if known.lower().endswith(f"/{wanted}")]
    if len(matches) == 1:
        return recipes[matches[0]]
    if matches:
        raise UserError(
            f"Several recipes are called {name}: {', '.join(matches)}. Give one in full."
        )
    if (path / "config.yaml").is_file():  # a run's folder
        return (path / "config.yaml").resolve()
    if path.is_dir():
        raise UserError(f"{path} is a folder. Give a YAML file, or the folder of a run.")
    hint = did_you_mean(wanted, recipes, 0) or "`toolkit list recipes` shows the recipes."
    raise UserError(f"There is no config file {path}, and no recipe named {name!r}. {hint}")
