"""`toolkit list`."""

import inspect
import shutil
import sys
import textwrap
from typing import Any

from toolkit.config import yaml_text
from toolkit.config.components import parameters
from toolkit.config.plugins import installed_plugins, load_plugin
from toolkit.config.recipes import all_recipes, describe_recipe
from toolkit.config.section import to_plain
from toolkit.utils import ArgumentParser, Registry, UserError, did_you_mean
from toolkit.utils.registry import owner

# The toolkit fills in these arguments, so they are left out of the listing.
_FILLED_IN = {
    "cfg",
    "info",
    "params",
    "lr",
    "weight_decay",
    "timeline",
    "max_iter",
    "optimizer",
    "module",
    "num_classes",
    "in_channels",
    "image_size",
    "classes",
    "class_counts",
    "dataset",
    "dataset_name",
    "output_dir",
}
_NAME_COLUMN = 36  # characters before a recipe's description


def main(argv: list[str]) -> None:
    parser = ArgumentParser(
        prog="toolkit list",
        description="Show the components that a config can name, with their arguments, and the\n"
        "recipes, with what each trains and its measured result.",
    )
    parser.add_argument(
        "kind", nargs="?", help="model, loss, dataset, ..., or recipes; default all"
    )
    parser.add_plugins()
    args = parser.parse_args(argv)
    wanted = (args.kind or "").lower().replace("_", " ")
    if wanted in ("recipe", "recipes", "config", "configs"):
        _print_recipes()
        return
    owners = _load_everything(args.plugin)
    registries = [
        registry
        for registry in sorted(Registry.instances, key=lambda registry: registry.kind)
        if wanted in ("", registry.kind, f"{registry.kind}s", f"{registry.kind}es")
    ]
    if not registries:
        kinds = [registry.kind for registry in Registry.instances] + ["recipes"]
        raise UserError(f"There is no kind {args.kind!r}. {did_you_mean(wanted, kinds, 30)}")
    for registry in registries:
        _print_registry(registry, owners)
    if not wanted:
        _print_recipes()


def _load_everything(named: list[str]) -> dict[str, str]:
    """Import the components of the toolkit and all plugins. Return the owners' names by module."""
    import toolkit.engine  # noqa: F401

    owners = {"toolkit": "toolkit"} | {load_plugin(name).__name__: name for name in named}
    for name in installed_plugins():
        try:
            owners[load_plugin(name).__name__] = f"plugin {name}"
        except Exception as error:
            print(f"warning: the plugin {name} is broken: {error!r}", file=sys.stderr)
    return owners


def _print_registry(registry: Registry, owners: dict[str, str]) -> None:
    width = shutil.get_terminal_size((120, 24)).columns
    print(f"{registry.kind}:")
    families = [(f"{prefix}/NAME", entry) for prefix, entry in registry.families.items()]
    for name, entry in [*registry, *families]:
        module = owner(entry)
        by = next(
            (who for top, who in owners.items() if f"{module}.".startswith(f"{top}.")), module
        )
        line = f"  {signature(name, entry)}  [{by}]"
        print(_filled(line, width, " " * 8))
        summary = (getattr(entry, "func", entry).__doc__ or "").strip().partition("\n")[0]
        if summary:
            print(f"      {summary}")
    if registry.others:
        print(f"  and {registry.others}")
    print()


def signature(name: str, entry: Any) -> str:
    """Return `name(argument=default, ...)`, without the arguments that the toolkit fills in."""
    shown = [_argument(p) for p in parameters(entry).values() if p.name not in _FILLED_IN]
    return f"{name}({', '.join(shown)})"


def _argument(parameter: inspect.Parameter) -> str:
    if parameter.default is parameter.empty:
        return parameter.name
    return f"{parameter.name}={_as_yaml(parameter.default)}"


def _as_yaml(value: object) -> str:
    try:
        return yaml_text.dump(to_plain(value), flow=True)
    except Exception:  # the default cannot be written as YAML
        return getattr(value, "__name__", str(value))


def _print_recipes() -> None:
    width = max(shutil.get_terminal_size((140, 24)).columns, 2 * _NAME_COLUMN)
    indent = " " * _NAME_COLUMN
    for title, found in (("recipes", all_recipes()), ("sweeps", all_recipes(sweeps=True))):
        print(f"{title}:")
        for name, path in found.items():
            summary, result = describe_recipe(path)
            print(_filled(f"  {name} ".ljust(_NAME_COLUMN) + summary, width, indent))
            if result:
                print(_filled(f"{indent}Result: {result}", width, indent))


def _filled(line: str, width: int, indent: str) -> str:
    return textwrap.fill(line, width, subsequent_indent=indent, break_on_hyphens=False)
