"""`toolkit list`."""

import shutil
import sys
import textwrap
from collections.abc import Callable

from toolkit.config import yaml_text
from toolkit.config.components import parameters
from toolkit.config.plugins import installed_plugins, load_plugin
from toolkit.config.recipes import all_recipes, describe_recipe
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
        "kind", nargs="?", default="", help="model, loss, ..., or recipes; default all"
    )
    parser.add_plugins()
    args = parser.parse_args(argv)
    wanted = args.kind.lower().replace("_", " ")
    if wanted.removesuffix("s") not in ("recipe", "config"):
        owners = _load_everything(args.plugin)
        registries = {registry.kind: registry for registry in Registry.instances}
        kinds = [kind for kind in registries if wanted in ("", kind, f"{kind}s", f"{kind}es")]
        if not kinds:
            hint = did_you_mean(wanted, [*registries, "recipes"], 30)
            raise UserError(f"There is no kind {args.kind!r}. {hint}")
        for kind in sorted(kinds):
            _print_registry(registries[kind], owners)
        if wanted:
            return
    for title, recipes in ("recipes", all_recipes()), ("sweeps", all_recipes(sweeps=True)):
        print(f"{title}:")
        for name, path in recipes.items():
            summary, result = describe_recipe(path)
            _print_wrapped(f"  {name} ".ljust(_NAME_COLUMN) + summary, _NAME_COLUMN)
            if result:
                _print_wrapped(f"{'':{_NAME_COLUMN}}Result: {result}", _NAME_COLUMN)


def _load_everything(named: list[str]) -> dict[str, str]:
    """Import the components of the toolkit and all plugins. Return the owners' names by module."""
    import toolkit.engine  # noqa: F401

    owners = {load_plugin(name).__name__: name for name in named}
    for name in installed_plugins():
        try:
            owners[load_plugin(name).__name__] = f"plugin {name}"
        except Exception as error:
            print(f"warning: the plugin {name} is broken: {error!r}", file=sys.stderr)
    return {"toolkit": "toolkit"} | owners


def _print_registry(registry: Registry, owners: dict[str, str]) -> None:
    print(f"{registry.kind}:")
    families = [(f"{prefix}/NAME", entry) for prefix, entry in registry.families.items()]
    for name, entry in [*registry, *families]:
        module = owner(entry)
        by = next((owners[top] for top in owners if f"{module}.".startswith(f"{top}.")), module)
        _print_wrapped(f"  {signature(name, entry)}  [{by}]", 8)
        if doc := getattr(entry, "func", entry).__doc__:
            print("     ", doc.strip().partition("\n")[0])
    print(f"  and {registry.others}\n" if registry.others else "")


def signature(name: str, entry: Callable[..., object]) -> str:
    """Return `name(argument=default, ...)`, without the arguments that the toolkit fills in."""
    shown = [
        key if parameter.default is parameter.empty else f"{key}={_as_yaml(parameter.default)}"
        for key, parameter in parameters(entry).items()
        if key not in _FILLED_IN
    ]
    return f"{name}({', '.join(shown)})"


def _as_yaml(value: object) -> str:
    try:
        return yaml_text.dump(value, flow=True)
    except Exception:  # The default cannot be written as YAML.
        return getattr(value, "__name__", str(value))


def _print_wrapped(line: str, indent: int) -> None:
    width = max(shutil.get_terminal_size((140, 24)).columns, 2 * indent)
    print(textwrap.fill(line, width, subsequent_indent=" " * indent, break_on_hyphens=False))
