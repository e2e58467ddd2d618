"""Names for the classes and functions that a config can choose."""

import inspect
import sys
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any, ClassVar, TypeVar, overload

from fvcore.common.registry import Registry as FvcoreRegistry

from .errors import UserError, did_you_mean

T = TypeVar("T")

Factory = Callable[..., Any]
"""A class or a function that builds a component."""


class Registry(FvcoreRegistry):
    """A table of the classes or functions that a config can choose by name. Names ignore case.

    A registry supports `name in registry` and `len`, and iterates over `(name, entry)` pairs.

    Args:
        kind: What the entries are, in the singular, such as `model`. Messages and `toolkit list`
            show this word.
        fallback: A function that is called with a name that is not registered, and returns an entry
            or None. With it, a registry can offer a whole library, such as `torch.optim`.
        others: A description of the fallback's names, for `toolkit list`. If it has `PREFIX/NAME`,
            the error for an unknown name says whether that name exists under the prefix.
        called_with: The number of arguments that a built entry is called with, such as 2 for a
            loss. If it is not 0, a plain function may be registered in place of a class: its first
            parameters take those arguments, and its further parameters come from `ARGS`.

    Attributes:
        instances: Every registry that has been created in this process.
        families: The factories given to `register_family`, by their prefixes in lower case.
    """

    instances: ClassVar[list["Registry"]] = []

    def __init__(
        self,
        kind: str,
        fallback: Callable[[str], Any] | None = None,
        others: str = "",
        called_with: int = 0,
    ) -> None:
        super().__init__(kind)
        self.kind = kind
        self._fallback = fallback
        self.others = others
        self.called_with = called_with
        self.families: dict[str, Factory] = {}
        Registry.instances.append(self)

    @overload
    def register(self, obj: str | None = None, *, name: str | None = None) -> Callable[[T], T]: ...
    @overload
    def register(self, obj: T, *, name: str | None = None) -> T: ...
    def register(self, obj: Any = None, *, name: str | None = None) -> Any:
        """Register a class or a function, by a plain call or as a decorator.

        Defining the same class or function again, as when a notebook cell runs twice, replaces the
        earlier entry.

        Args:
            obj: The class or function. For a decorator, leave it out or give the name here.
            name: The name that configs use. The default is the object's `__name__`.

        Returns:
            `obj`, or a decorator if no object was given.

        Raises:
            UserError: If a different entry already has this name.
        """
        if isinstance(obj, str):
            obj, name = None, obj
        if obj is None:
            return partial(self.register, name=name)
        name = name or obj.__name__
        name = find_key(self._obj_map, name) or name
        taken = self._obj_map.get(name, obj)
        if taken is not obj and not _is_redefinition(taken, obj):
            raise UserError(
                f"Two {self.kind} entries are named {name!r}: one in {owner(taken)} and one in "
                f"{owner(obj)}. Rename one with register(name=...)."
            )
        self._obj_map[name] = obj
        return obj

    def register_family(self, prefix: str, factory: Factory) -> None:
        """Register one factory for all names of the form `prefix/REST`, such as `timm/resnet18`.

        Args:
            prefix: The part of the name before the first slash.
            factory: A class or function, which gets `REST` as its first positional argument.
        """
        self.families[prefix.lower()] = factory

    def forget(self, module: str) -> None:
        """Remove the entries that a module defines, before that module is run again.

        Args:
            module: The module's `__name__`.
        """
        for name, entry in self:
            if owner(entry) == module:
                del self._obj_map[name]

    def get(self, name: str) -> Any:
        """Look up an entry among the registered names, then the families, then the fallback.

        Args:
            name: The entry's name, in any case.

        Returns:
            The class or function. It is not called.

        Raises:
            UserError: If there is no such entry. The message suggests similar names.
        """
        found = self._find(name)
        if found is None:
            hint = did_you_mean(name, self.names(), 30)
            raise UnknownNameError(f"There is no {self.kind} named {name!r}. {hint}".rstrip())
        return found

    def _find(self, name: str) -> Any:
        if known := find_key(self._obj_map, name):
            return self._obj_map[known]
        prefix, _, rest = name.partition("/")
        if rest and prefix.lower() in self.families:
            return partial(self.families[prefix.lower()], rest)
        return self._fallback(name) if self._fallback else None

    def names(self) -> list[str]:
        """Return the registered names, sorted, without those of families and the fallback."""
        return sorted(self._obj_map, key=str.lower)

    def __contains__(self, name: str) -> bool:
        return self._find(name) is not None

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return ((name, self._obj_map[name]) for name in self.names())

    def __len__(self) -> int:
        return len(self._obj_map)


class UnknownNameError(UserError):
    """A registry has no entry of the name that was asked for."""


def find_key(keys: Collection[str], name: str) -> str | None:
    """Return the one of `keys` that is `name` in any letter case, preferably its own, or None."""
    if name in keys:
        return name
    return next((key for key in keys if key.lower() == name.lower()), None)


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Return `inspect.signature(function)`, even if an annotation names something undefined.

    That is so for a name that is imported under `TYPE_CHECKING`. From Python 3.14 on, a module
    need not quote such an annotation, and `inspect.signature` raises a `NameError` for it.

    Args:
        function: A function, a class or any other callable.
    """
    if sys.version_info >= (3, 14):
        import annotationlib

        return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    return inspect.signature(function)


def owner(obj: object) -> str:
    """Return the name of the module that defines a registered object."""
    return str(getattr(getattr(obj, "func", obj), "__module__", "?"))


def _is_redefinition(old: object, new: object) -> bool:
    """Whether `new` is `old` defined again, as when a notebook cell runs twice."""
    name = getattr(new, "__qualname__", "<instance>")  # Locals and lambdas have a `<` too.
    return "<" not in name and (owner(old), getattr(old, "__qualname__", "")) == (owner(new), name)
