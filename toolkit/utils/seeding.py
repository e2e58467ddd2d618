"""Seeding, saving and restoring the global random generators of Python, NumPy and torch."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from . import device
from .aliases import State

__all__ = ["derive_seed", "generator", "isolated_rng", "seed_all", "seed_host"]

_numpy: Any = np.random  # Its annotations lack the bit generators' functions, and blur the state.


def derive_seed(*parts: int | str) -> int:
    """Derive a seed from several values, as in `derive_seed(cfg.SEED, "epoch", epoch)`.

    Args:
        *parts: Numbers and strings. The seed depends on each of them and on their order.

    Returns:
        A seed of 32 bits, which is all that the CPU generators use. It is the same in every
            process.
    """
    text = "/".join(map(str, parts))
    return int.from_bytes(hashlib.blake2s(text.encode(), digest_size=4).digest())


def generator(*parts: int | str) -> torch.Generator:
    """Make a torch generator on the CPU that is independent of the global one.

    Args:
        *parts: The values to derive the seed from, as for `derive_seed`.

    Returns:
        A new generator, seeded with `derive_seed(*parts)`.
    """
    return torch.Generator().manual_seed(derive_seed(*parts))


def seed_host(seed: int) -> None:
    """Seed the global generators of Python, NumPy and torch on the CPU.

    This is cheap enough to call for every sample.

    Args:
        seed: A number from 0 to 2**32 - 1, such as `derive_seed` returns.
    """
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def seed_all(seed: int) -> None:
    """Seed the generators that `seed_host` seeds, and that of the accelerator if one is in use.

    Args:
        seed: A number from 0 to 2**32 - 1, such as `derive_seed` returns.
    """
    seed_host(seed)
    for backend in device.backends_in_use().values():
        backend.manual_seed(seed)


def get_rng_state() -> State:
    """Return the state of all global generators, in types that a checkpoint can hold."""
    name, keys, *rest = _numpy.get_state()
    return {
        "python": random.getstate(),
        "numpy": (name, torch.from_numpy(keys.astype(np.int64)), *rest),
        "torch": torch.get_rng_state(),
        **device.generator_state(),
    }


def set_rng_state(state: State) -> None:
    random.setstate(state["python"])
    name, keys, *rest = state["numpy"]
    np.random.set_state((name, keys.numpy().astype(np.uint32), *rest))
    torch.set_rng_state(state["torch"])
    device.set_generator_state(state)


@contextmanager
def isolated_rng(seed: int | None = None) -> Iterator[None]:
    """Restore all global generators after the block, so that its draws do not affect the run.

    Args:
        seed: The seed for the generators inside the block. With None, they continue from their
            current state.
    """
    state = get_rng_state()
    try:
        if seed is not None:
            seed_all(seed)
        yield
    finally:
        set_rng_state(state)


@contextmanager
def borrowed_generators(scratch: np.random.BitGenerator) -> Iterator[None]:
    """Like `isolated_rng`, but quick enough for every batch. The block must seed what it uses.

    Copying NumPy's state is slow, so NumPy draws from `scratch` instead. That makes it forget the
    spare number that it keeps after drawing an odd count of normal ones.
    """
    python = random.getstate()
    numpy = _numpy.get_bit_generator()
    host = torch.get_rng_state()
    accelerator = device.generator_state()
    _numpy.set_bit_generator(scratch)
    try:
        yield
    finally:
        random.setstate(python)
        _numpy.set_bit_generator(numpy)
        torch.set_rng_state(host)
        device.set_generator_state(accelerator)
