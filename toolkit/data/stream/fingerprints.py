"""Numbers that tell a stream's items apart, and are the same in every process."""

import os
import pickle
import zlib
from typing import Any

import numpy as np
import torch

_VALUES_LOOKED_AT = 16384


def fingerprint(item: Any) -> int:
    """A 32-bit checksum of an item's content. An item that cannot be read gets a random one."""
    checksum = _Checksum()
    pickler = _ContentPickler(checksum, protocol=4)
    pickler.fast = True  # otherwise the bytes depend on which equal objects are identical
    try:
        pickler.dump(item)
    except Exception:
        return int.from_bytes(os.urandom(4))
    return checksum.value


def chained(earlier: int, item: Any) -> int:
    """The checksum of a sequence, from that of all its items but the last."""
    return zlib.crc32(fingerprint(item).to_bytes(4), earlier)


class _Checksum:
    value = 0

    def write(self, data: Any) -> None:
        self.value = zlib.crc32(data, self.value)


class _ContentPickler(pickle.Pickler):
    """A tensor's own pickle holds its address, and all of the storage that it is a view of."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            value = value.detach().cpu().to_dense()
            value = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
        if not isinstance(value, np.ndarray):
            return NotImplemented
        # An odd step does not keep to one column or channel of an image of even size.
        some = value.reshape(-1)[:: value.size // _VALUES_LOOKED_AT | 1]
        return tuple, ((value.shape, some.tolist() if some.dtype.hasobject else some.tobytes()),)
