"""Names for the classes and functions that a config can choose."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, TypeVar, overload

from fvcore.common.registry import Registry as FvcoreRegistry

from .errors import UserError, did_you_mean

T = TypeVar("T")


class Registry(FvcoreRegistry):
    """Maps names, ignoring case, to classes or functions.

    Args:
        kind: what the entries are, in the singular, as messages and `toolkit list` show it.
        fallback: asked for a name that nobody registered; returns the entry or None. It lets a
            registry offer a whole library, such as `torch.optim`, without listing it.
        called_with: if what an entry builds is called with so many arguments, a plain function of
            that many may be registered in its place. Its further parameters are its `ARGS`.
        others: describes the fallback's names for `toolkit list`.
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
        self.others, self.called_with = others, called_with
        self._spellings: dict[str, str] = {}
        self._families: dict[str, Callable[..., Any]] = {}
        Registry.instances.append(self)

    @overload
    def register(self, obj: str | None = None, *, name: str | None = None) -> Callable[[T], T]: ...
    @overload
    def register(self, obj: T, *, name: str | None = None) -> T: ...
    def register(self, obj: Any = None, *, name: str | None = None) -> Any:
        """Register `obj` under `name` (by default its own), as a decorator or as a plain call."""
        if isinstance(obj, str):
            obj, name = None, obj
        if obj is None:
            return lambda decorated: self.register(decorated, name=name)
        name = name or obj.__name__
        taken = self._obj_map.get(self._spellings.get(name.lower(), name))
        if taken is not None and not _is_redefinition(taken, obj):
            raise UserError(
                f"Two {self.kind} entries are named {name!r}: one in {owner(taken)} and one in "
                f"{owner(obj)}. Rename one with register(name=...)."
            )
        self._obj_map[self._spellings.setdefault(name.lower(), name)] = obj
        return obj

    def register_family(self, prefix: str, factory: Callable[..., Any]) -> None:
        """Serve every name `prefix/REST` by `factory`, whose first, positional argument is REST."""
        self._families[prefix.lower()] = factory

    def families(self) -> dict[str, Callable[..., Any]]:
        """The factories of `register_family`, by their prefixes."""
        return dict(self._families)

    def forget(self, module: str) -> None:
        """Drop the entries that a module defines, before it is imported again."""
        for name in [name for name, entry in self._obj_map.items() if owner(entry) == module]:
            del self._obj_map[name], self._spellings[name.lower()]

    def get(self, name: str) -> Any:
        found = self._find(name)
        if found is None:
            raise UnknownNameError(self, name)
        return found

    def _find(self, name: str) -> Any:
        if name.lower() in self._spellings:
            return self._obj_map[self._spellings[name.lower()]]
        prefix, _, rest = name.partition("/")
        if rest and prefix.lower() in self._families:
            return functools.partial(self._families[prefix.lower()], rest)
        return self._fallback(name) if self._fallback else None

    def names(self) -> list[str]:
        """The registered names, sorted. Those that only the fallback knows are not listed."""
        return sorted(self._obj_map, key=str.lower)

    def __contains__(self, name: str) -> bool:
        return self._find(name) is not None

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return ((name, self._obj_map[name]) for name in self.names())

    def __len__(self) -> int:
        return len(self._obj_map)


class UnknownNameError(UserError):
    def __init__(self, registry: Registry, name: str) -> None:
        hint = did_you_mean(name, registry.names())
        super().__init__(f"There is no {registry.kind} named {name!r}. {hint}".rstrip())


def owner(obj: Any) -> str:
    """The module that defines a registered object."""
    return str(getattr(getattr(obj, "func", obj), "__module__", "?"))


def _is_redefinition(old: Any, new: Any) -> bool:
    """Whether `new` is `old` defined again, as when a notebook cell runs twice."""
    if old is new:
        return True
    if not (inspect.isclass(new) or inspect.isfunction(new)) or "<" in new.__qualname__:
        return False
    return (owner(old), getattr(old, "__qualname__", None)) == (owner(new), new.__qualname__)
