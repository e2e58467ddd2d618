"""Seeds for, and the state of, the global generators of Python, NumPy and torch."""

import contextlib
import hashlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from . import device

__all__ = ["derive_seed", "generator", "isolated_rng", "seed_all", "seed_host"]


def derive_seed(*parts: int | str) -> int:
    """A 32-bit seed (all that CPU generators keep) that depends on every part and their order."""
    text = "/".join(str(part) for part in parts)
    return int.from_bytes(hashlib.blake2s(text.encode(), digest_size=4).digest())


def generator(*parts: int | str) -> torch.Generator:
    """A new CPU generator seeded with `derive_seed(*parts)`."""
    return torch.Generator().manual_seed(derive_seed(*parts))


def seed_host(seed: int) -> None:
    """Seed Python, NumPy and torch's CPU generator. It is cheap enough to call per sample."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def seed_all(seed: int) -> None:
    """Seed the host's generators and the current accelerator's."""
    seed_host(seed)
    device.seed_generator(seed)


def get_rng_state() -> dict[str, Any]:
    """The state of all global generators, in types that a checkpoint can hold."""
    numpy_state: Any = np.random.get_state()
    name, keys, *rest = numpy_state
    return {
        "python": random.getstate(),
        "numpy": (name, torch.from_numpy(keys.astype(np.int64)), *rest),
        "torch": torch.get_rng_state(),
        **device.generator_state(),
    }


def set_rng_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    name, keys, *rest = state["numpy"]
    np.random.set_state((name, keys.numpy().astype(np.uint32), *rest))
    torch.set_rng_state(state["torch"])
    device.set_generator_state(state)


@contextlib.contextmanager
def isolated_rng(seed: int | None = None) -> Iterator[None]:
    """Run a block, seeded if `seed` is given, and put all global generators back afterwards."""
    state = get_rng_state()
    try:
        if seed is not None:
            seed_all(seed)
        yield
    finally:
        set_rng_state(state)


class ResumedGenerators:
    """The global generators as a part of a checkpoint. A loaded state waits for `apply`."""

    def __init__(self) -> None:
        self._loaded: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        return get_rng_state()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded = state

    def apply(self, fallback_seed: int) -> None:
        """Go on from the loaded state or, if there is none, from this seed."""
        if self._loaded:
            set_rng_state(self._loaded)
        else:
            seed_all(fallback_seed)
