"""Changing an object's attributes for the length of a block."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def temporarily(owner: object, **values: object) -> Iterator[None]:
    """Set attributes of `owner` inside the block, and give them their earlier values afterwards."""
    earlier = {name: getattr(owner, name) for name in values}
    try:
        for name, value in values.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in earlier.items():
            setattr(owner, name, value)
