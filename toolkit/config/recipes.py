"""Finding a config by name among the shipped recipes and those of installed plugins."""

import importlib.util
from pathlib import Path

from toolkit.utils import UserError, did_you_mean
from toolkit.utils.file_io import local_path

from .plugins import installed_plugins

SWEEP_SUFFIX = ".sweep.yaml"


def _recipe_folder(module: str) -> Path | None:
    """`configs` inside a package or, in a checkout, beside it. The package is not imported."""
    spec = importlib.util.find_spec(module.partition(".")[0])
    if spec is None or not spec.submodule_search_locations:
        return None
    top = Path(next(iter(spec.submodule_search_locations)))
    folders = [top.joinpath(*module.split(".")[1:], "configs"), top / "configs"]
    if (top.parent / "pyproject.toml").exists() or (top.parent / "README.md").exists():
        folders.append(top.parent / "configs")
    return next((folder.resolve() for folder in folders if folder.is_dir()), None)


def all_recipes(sweeps: bool = False) -> dict[str, Path]:
    """Every recipe by its name: `quickstart`, `cifar10/wrn`, or `PLUGIN/NAME` for a plugin's.

    With `sweeps`, the sweep files instead.
    """
    owners = {"": "toolkit"} | {f"{name}/": module for name, module in installed_plugins().items()}
    recipes: dict[str, Path] = {}
    for prefix, module in owners.items():
        if (folder := _recipe_folder(module)) is not None:
            for path in sorted(folder.rglob("*.yaml")):
                if path.name.endswith(SWEEP_SUFFIX) == sweeps:
                    name = str(path.relative_to(folder)).removesuffix(SWEEP_SUFFIX)
                    recipes.setdefault(prefix + name.removesuffix(".yaml"), path)
    return recipes


def recipe_name(path: Path) -> str:
    return next((name for name, known in all_recipes().items() if known == path), path.stem)


def find_config(name: str, folder: Path) -> Path:
    """The real path of the config `name`: a file, taken from `folder`, or else a recipe."""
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
    if path.is_dir():
        raise UserError(f"{path} is a folder. Give a YAML file, such as {path / 'config.yaml'}.")
    hint = did_you_mean(wanted, recipes, 0) or "`toolkit list recipes` shows the recipes."
    raise UserError(f"There is no config file {path}, and no recipe named {name!r}. {hint}")
