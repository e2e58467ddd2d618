"""Finding and importing plugins: `.py` files, modules and installed entry points."""

import ast
import contextlib
import hashlib
import importlib
import importlib.metadata
import importlib.util
import itertools
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from toolkit.utils import Registry, UserError, did_you_mean
from toolkit.utils.registry import owner

ENTRY_POINT_GROUP = "toolkit.plugins"

_loaded: dict[str, ModuleType] = {}
_running_source: dict[Path, bytes] = {}  # each file's contents when its plugin was imported


def installed_plugins() -> dict[str, str]:
    """Return the module name of each installed plugin, by plugin name. Nothing is imported."""
    points = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
    return {point.name: point.module for point in points}


def loaded_plugins() -> list[str]:
    return list(_loaded)


def is_file_plugin(plugin: str) -> bool:
    return plugin.lower().endswith(".py")


def canonical(plugin: str, folder: Path) -> str:
    """Return `plugin` as a config stores it. A file's path is made absolute, from `folder`."""
    return str((folder / Path(plugin).expanduser()).resolve()) if is_file_plugin(plugin) else plugin


def load_plugin(plugin: str) -> ModuleType:
    """Import a plugin, unless it is imported already. An error inside it keeps its traceback."""
    plugin = canonical(plugin, Path.cwd())
    if plugin not in _loaded:
        load = _load_file if is_file_plugin(plugin) else _load_module
        _loaded[plugin] = load(plugin)
        source_digests([_loaded[plugin]])
    return _loaded[plugin]


def load_current_plugin(plugin: str) -> ModuleType:
    """Like `load_plugin`, but run a file again if it was edited since, as happens in notebooks."""
    module = load_plugin(plugin)
    edited = edited_since_import([module])
    own = {Path(file): each for file, each in _modules_by_file().items() if Path(file) in edited}
    runs_as_script = "__main__" in {each.__name__ for each in (module, *own.values())}
    if not own or runs_as_script or hasattr(module, "__path__"):  # unsafe to run a second time
        return module
    helpers = [each for each in own.values() if each is not module]
    for each in [*helpers, module]:
        path = Path(str(each.__file__))
        source = path.read_bytes()
        for registry in Registry.instances:
            registry.forget(each.__name__)
        # importlib.reload would use stale bytecode if the edit came within the same second.
        exec(compile(source, path, "exec"), vars(each))
        _running_source[path] = source
    return module


def _modules_by_file() -> dict[str, ModuleType]:
    # A lazy module would be imported by a look at its attribute `__file__`.
    files = ((getattr(m, "__dict__", {}).get("__file__"), m) for m in list(sys.modules.values()))
    return {file: module for file, module in files if isinstance(file, str)}


def _load_module(plugin: str) -> ModuleType:
    installed = installed_plugins()
    name = installed.get(plugin, plugin)
    if all(part.isidentifier() for part in name.split(".")):
        if importlib.util.find_spec(name.partition(".")[0]) is None:
            # `python -m toolkit` searches the working directory, so make the script do so too.
            _extend_path(os.getcwd())
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if plugin in installed or not f"{name}.".startswith(f"{error.name}."):
                raise
    raise UserError(
        f"PLUGINS names {plugin!r}, which is not an installed plugin, an importable module or a "
        f".py file. Install it, or correct the name. {did_you_mean(plugin, installed, 0)}".rstrip()
    )


def _load_file(plugin: str) -> ModuleType:
    path = Path(plugin)
    if not path.is_file():
        raise UserError(
            f"PLUGINS names the file {path}, which does not exist. A relative path starts at "
            "the YAML file that names it."
        )
    for name in (path.stem, "__main__"):  # the file may be imported already, or be the script
        file = getattr(sys.modules.get(name), "__file__", None)
        if file and Path(file).resolve() == path:
            return sys.modules[name]
    _extend_path(str(path.parent))  # so that the plugin can import the files beside it
    if path.stem.isidentifier() and path.stem not in sys.modules:
        found = importlib.util.find_spec(path.stem)
        if found and found.origin and Path(found.origin).resolve() == path:
            return importlib.import_module(path.stem)
    name = f"{path.stem.replace('.', '_')}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise UserError(f"PLUGINS names {path}, which Python cannot import. Name it *.py.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _extend_path(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()


def plugin_that_offers(registry: Registry, name: str) -> str | None:
    """Return the installed plugin that registers `name`, importing plugins to find it, or None."""
    for plugin in installed_plugins():
        try:
            package = load_plugin(plugin).__name__
        except Exception:  # a broken plugin must not hide the error that led here
            continue
        if name in registry and owner(registry.get(name)).startswith(package):
            return plugin
    return None


def source_digests(modules: Sequence[ModuleType]) -> dict[str, str]:
    """Return digests of the running source code by package or file name, to detect changes."""
    digests = {}
    for name, files in _source_files(modules).items():
        sources = (_running_source.setdefault(file, file.read_bytes()) for file in sorted(files))
        digests[name] = hashlib.sha256(b"".join(sources)).hexdigest()[:16]
    return digests


def names_looked_up(modules: Sequence[ModuleType]) -> set[str]:
    """Return every `NAME` that the modules' source reads as `x.NAME` or `x["NAME"]`."""
    names = set()
    for file in itertools.chain(*_source_files(modules).values()):
        with contextlib.suppress(SyntaxError, ValueError):  # the file may be half edited
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
                    names.add(node.attr)
                elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
                    names.add(str(node.slice.value))
    return names


def edited_since_import(modules: Sequence[ModuleType]) -> list[Path]:
    files = [file for group in _source_files(modules).values() for file in group]
    return [file for file in files if _running_source.get(file) not in (None, file.read_bytes())]


def _source_files(modules: Sequence[ModuleType]) -> dict[str, list[Path]]:
    """Return the source files of plugins, by package or file name.

    A package has all of its files. A single file is listed with the imported files in its folder.
    """
    sources: dict[str, list[Path]] = {}
    for module in modules:
        if hasattr(module, "__path__"):
            sources[module.__name__] = [
                f for root in module.__path__ for f in Path(root).rglob("*.py")
            ]
        elif folder := os.path.dirname(vars(module).get("__file__") or ""):
            beside = (Path(file) for file in _modules_by_file() if os.path.dirname(file) == folder)
            sources |= {file.name: [file] for file in beside if file.is_file()}
    return sources
