"""Finding and importing plugins: `.py` files, modules and installed entry points."""

import ast
import hashlib
import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path
from types import ModuleType

from toolkit.utils import Registry, UserError, did_you_mean
from toolkit.utils.registry import owner

_loaded: dict[str, ModuleType] = {}
_running_source: dict[Path, bytes] = {}  # each file's contents when its plugin was imported


def installed_plugins() -> dict[str, str]:
    """Return the module name of each installed plugin, by plugin name. Nothing is imported."""
    points = importlib.metadata.entry_points(group="toolkit.plugins")
    return {point.name: point.module for point in points}


def loaded_plugins() -> list[str]:
    return list(_loaded)


def canonical(plugin: str, folder: Path = Path()) -> str:
    """Return `plugin` as a config stores it. A file's path is made absolute, from `folder`."""
    is_file = plugin.lower().endswith(".py")
    return str((folder / os.path.expanduser(plugin)).resolve()) if is_file else plugin


def load_plugin(plugin: str) -> ModuleType:
    """Import a plugin, unless it is imported already. An error inside it keeps its traceback."""
    plugin = canonical(plugin)
    if plugin not in _loaded:
        is_file = plugin.lower().endswith(".py")
        _loaded[plugin] = _load_file(Path(plugin)) if is_file else _load_module(plugin)
        source_digests([_loaded[plugin]])  # This remembers the source, before it can be edited.
    return _loaded[plugin]


def load_current_plugin(plugin: str) -> ModuleType:
    """Like `load_plugin`, but run a file again if it was edited since, as happens in notebooks."""
    module = load_plugin(plugin)
    if hasattr(module, "__path__"):  # A package is not safe to run a second time, nor is a script.
        return module
    edited = [each for path, each in _modules_beside(module).items() if _is_edited(path)]
    if edited and sys.modules["__main__"] not in [module, *edited]:
        for each in [*(helper for helper in edited if helper is not module), module]:
            path = Path(_file_of(each))
            source = path.read_bytes()
            for registry in Registry.instances:
                registry.forget(each.__name__)
            # importlib.reload would use stale bytecode if the edit came within the same second.
            exec(compile(source, path, "exec"), vars(each))
            _running_source[path] = source
    return module


def _load_module(plugin: str) -> ModuleType:
    installed = installed_plugins()
    name = installed.get(plugin, plugin)
    if all(map(str.isidentifier, name.split("."))):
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


def _load_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UserError(
            f"PLUGINS names the file {path}, which does not exist. A relative path starts at "
            "the YAML file that names it."
        )
    name = path.stem
    for module in sys.modules.get(name), sys.modules["__main__"]:
        if module and Path(_file_of(module)).resolve() == path:  # It is imported, or is the script.
            return module
    _extend_path(str(path.parent))  # The plugin may import the files beside it.
    found = name.isidentifier() and name not in sys.modules and importlib.util.find_spec(name)
    if found and Path(str(found.origin)).resolve() == path:
        return importlib.import_module(name)
    name = f"{name.replace('.', '_')}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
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
        # A broken plugin must not hide the error that led here.
        with suppress(Exception):
            package = load_plugin(plugin).__name__
            if owner(registry.get(name)).startswith(package):
                return plugin
    return None


def source_digests(modules: Iterable[ModuleType]) -> dict[str, str]:
    """Return digests of the running source code by package or file name, to detect changes."""
    digests = {}
    for name, files in _source_files(modules).items():
        _running_source.update({file: file.read_bytes() for file in files - _running_source.keys()})
        source = b"".join(_running_source[file] for file in sorted(files))
        digests[name] = hashlib.sha256(source).hexdigest()[:16]
    return digests


def names_looked_up(modules: Iterable[ModuleType]) -> set[str]:
    """Return every `NAME` that the modules' source reads as `x.NAME` or `x["NAME"]`."""
    names = set()
    for file in chain(*_source_files(modules).values()):
        with suppress(SyntaxError, ValueError):  # The file may be half edited.
            for node in ast.walk(ast.parse(file.read_bytes())):
                match node:
                    case ast.Attribute(_, name, ast.Load()) | ast.Subscript(_, ast.Constant(name)):
                        names.add(str(name))
    return names


def edited_since_import(modules: Iterable[ModuleType]) -> list[Path]:
    return list(filter(_is_edited, chain(*_source_files(modules).values())))


def _is_edited(file: Path) -> bool:
    return file in _running_source and _running_source[file] != file.read_bytes()


def _source_files(modules: Iterable[ModuleType]) -> dict[str, list[Path]]:
    """Return the source files of plugins, by package or file name.

    A package has all of its files. A single file is listed with the imported files in its folder.
    """
    files = {}
    for module in modules:
        if hasattr(module, "__path__"):
            files[module.__name__] = [f for top in module.__path__ for f in Path(top).rglob("*.py")]
        else:
            files |= {file.name: [file] for file in _modules_beside(module)}
    return files


def _modules_beside(module: ModuleType) -> dict[Path, ModuleType]:
    """Return the imported modules in the folder of `module`, itself included, by their files."""
    folder = os.path.dirname(_file_of(module))
    modules = {_file_of(each): each for each in list(sys.modules.values())}
    return {
        Path(file): each
        for file, each in modules.items()
        if folder and os.path.dirname(file) == folder and os.path.isfile(file)
    }


def _file_of(module: object) -> str:
    # A lazy module would be imported by a look at its attribute `__file__`.
    return str(getattr(module, "__dict__", {}).get("__file__") or "")
