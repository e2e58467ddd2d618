"""Checksums that tell a stream's items apart, and are the same in every process."""

import io
import os
import pickle
import zlib
from typing import Any

import numpy as np
import torch

_VALUES_LOOKED_AT = 16384


def fingerprint(item: object) -> int:
    """A 32-bit checksum of an item's content. An item that cannot be pickled gets a random one."""
    content = io.BytesIO()
    pickler = _ContentPickler(content, protocol=4)
    # Turn off the memo, or the bytes would depend on whether equal objects are the same object.
    pickler.fast = True
    try:
        pickler.dump(item)
    except Exception:
        content.write(os.urandom(8))
    return zlib.crc32(content.getbuffer())


class _ContentPickler(pickle.Pickler):
    """Pickles tensors and arrays as their shape and a sample of their values.

    A tensor's usual pickle is unsuitable, because it includes the tensor's address and the whole
    storage of which the tensor is a view.
    """

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, torch.Tensor):
            value = value.detach().cpu().to_dense()
            value = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
        if not isinstance(value, np.ndarray):
            return NotImplemented
        # The step is odd so that it does not stay in one column or channel of an even-sized image.
        some = value.reshape(-1)[:: value.size // _VALUES_LOOKED_AT | 1]
        return tuple, ((value.shape, some.tolist() if some.dtype.hasobject else some.tobytes()),)
