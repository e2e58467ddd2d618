"""Finding out which parts of the config a plugin may change, without importing the plugin.

Importing a plugin usually imports torch, which takes seconds. This module reads the source of the
plugin's `add_config` instead, and notes each top-level name that it uses on the config, such as
`KNN` in `cfg.KNN = CfgNode()`. A plugin can neither add nor change a key under any other name.

Only the common ways to write `add_config` are understood. For any other, the answer is "unknown"
and never a guess, because a wrong answer would refuse a key that exists.
"""

import ast
import importlib.util
from collections.abc import Iterator, Sequence
from pathlib import Path

from .plugins import installed_plugins, is_file_plugin

# With any of these, a file can bind or use a name in a way that its syntax does not show.
_DYNAMIC_NAMES = {"globals", "locals", "exec", "eval"}


class _UnknownError(Exception):
    """The source does not show what the plugin does with the config."""


def names_used_by(plugins: Sequence[str]) -> set[str] | None:
    """Return the top-level config names, in capitals, that the plugins' `add_config` may use.

    The result is None if that cannot be known without importing one of the plugins.
    """
    installed = installed_plugins() if plugins else {}
    names: set[str] = set()
    try:
        for plugin in plugins:
            name = installed.get(plugin, plugin)
            module = _Module(Path(plugin) if is_file_plugin(plugin) else _find_source(name))
            if _bindings(module.tree, "add_config"):
                names.update(name.upper() for name in module.names_used_by("add_config"))
    # A plugin that is missing or broken is reported, with a better message, when it is imported.
    except (_UnknownError, OSError, SyntaxError, ValueError, ImportError, RecursionError):
        return None
    return names


class _Module:
    """The parsed source of one Python file."""

    def __init__(self, path: Path) -> None:
        self.path, self.tree = path, ast.parse(path.read_bytes())
        used = {node.id for node in ast.walk(self.tree) if isinstance(node, ast.Name)}
        has_getattr = any(getattr(node, "name", "") == "__getattr__" for node in self.tree.body)
        if used & _DYNAMIC_NAMES or has_getattr or _bindings(self.tree, "*"):
            raise _UnknownError

    def names_used_by(self, function: str) -> Iterator[str]:
        """Yield the names that a function, defined or imported here, uses on its first argument."""
        statement, binding = self._definition(function)
        if isinstance(statement, ast.ImportFrom) and isinstance(binding, ast.alias):
            yield from _Module(self._source_of(statement)).names_used_by(binding.name)
        elif isinstance(binding, ast.FunctionDef) and not binding.decorator_list:
            yield from self._names_used_in(binding)
        else:
            raise _UnknownError

    def _names_used_in(self, function: ast.FunctionDef) -> Iterator[str]:
        parameters = [*function.args.posonlyargs, *function.args.args]
        if not parameters:
            raise _UnknownError
        parents = {
            child: node for node in ast.walk(function) for child in ast.iter_child_nodes(node)
        }
        for node, parent in parents.items():
            if not (isinstance(node, ast.Name) and node.id == parameters[0].arg):
                continue
            match parent, parents.get(parent):
                case ast.Attribute(attr=name), _ if name.isupper():  # cfg.NAME
                    yield name
                case ast.Attribute(attr="define" | "define_component"), ast.Call(
                    func=method, args=[name_node, *_]
                ) if method is parent:
                    yield from _texts(name_node, function)
                case ast.Subscript(value=owner, slice=name_node), _ if owner is node:  # cfg[name]
                    yield from _texts(name_node, function)
                case ast.Compare(), _:  # "NAME" in cfg
                    pass
                case ast.Call(func=callee, args=[first, *_]), _ if first is node:  # helper(cfg)
                    for each in _possible_values(callee, function):
                        yield from self._names_used_by_call(each)
                case _:
                    raise _UnknownError

    def _names_used_by_call(self, callee: ast.expr | None) -> Iterator[str]:
        match callee:
            case ast.Name(id=function):
                return self.names_used_by(function)
            case ast.Attribute(value=ast.Name(id=owner), attr=function):
                match self._definition(owner):
                    case ast.Import(), ast.alias(name=module) if "." not in module:
                        return _Module(_find_source(module)).names_used_by(function)
        raise _UnknownError

    def _definition(self, name: str) -> tuple[ast.stmt, ast.AST]:
        """Return the top-level statement and the node that bind `name`, if nothing else does."""
        if len(bindings := _bindings(self.tree, name)) == 1:
            for statement in self.tree.body:
                if bindings[0] in (statement, *getattr(statement, "names", ())):
                    return statement, bindings[0]
        raise _UnknownError

    def _source_of(self, statement: ast.ImportFrom) -> Path:
        if not statement.module:
            raise _UnknownError
        if not statement.level:
            return _find_source(statement.module)
        folder = self.path.parent.joinpath(*[".."] * (statement.level - 1))
        return _source_below(folder, statement.module)


def _find_source(module: str) -> Path:
    """Return a module's file. Unlike `find_spec` of a dotted name, this imports no package."""
    top, _, rest = module.partition(".")
    spec = importlib.util.find_spec(top)
    if spec is None or not (spec.origin and spec.origin.endswith(".py")):
        raise _UnknownError
    return _source_below(Path(spec.origin).parent, rest) if rest else Path(spec.origin)


def _source_below(folder: Path, module: str) -> Path:
    path = folder.joinpath(*module.split("."))
    return path / "__init__.py" if (path / "__init__.py").is_file() else path.with_suffix(".py")


def _bindings(tree: ast.AST, name: str) -> list[ast.AST]:
    """Return every node that gives `name` a value, in any scope."""

    def bound_by(node: ast.AST) -> object:
        match node:
            case ast.Name(ctx=ast.Load()):
                return None
            case ast.Name(id=bound) | ast.arg(arg=bound):
                return bound
            case ast.alias():
                return node.asname or node.name.partition(".")[0]
        return getattr(node, "name", None)  # a function, a class, or `except ... as name`

    return [node for node in ast.walk(tree) if bound_by(node) == name]


def _possible_values(node: ast.expr, function: ast.FunctionDef) -> Sequence[ast.expr | None]:
    """Return what the variable of a loop over a literal stands for, or else the node itself."""
    if isinstance(node, ast.Name) and len(bindings := _bindings(function, node.id)) == 1:
        for loop in ast.walk(function):
            match loop:
                case ast.For(target=target, iter=ast.Tuple(elts=items) | ast.List(elts=items)):
                    if target is bindings[0]:
                        return items
                case ast.For(
                    target=ast.Tuple(elts=[target, _]),
                    iter=ast.Call(func=ast.Attribute(value=ast.Dict(keys=keys), attr="items")),
                ) if target is bindings[0]:
                    return keys
    return [node]


def _texts(node: ast.expr, function: ast.FunctionDef) -> Iterator[str]:
    for each in _possible_values(node, function):
        if not (isinstance(each, ast.Constant) and isinstance(each.value, str)):
            raise _UnknownError
        yield each.value
