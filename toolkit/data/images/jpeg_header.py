"""Reading an ordinary JPEG's size without Pillow, which takes a seventh of a decoding to do so."""

import struct

_FRAMES = (0xC0, 0xC1, 0xC2)  # These markers begin a baseline, extended or progressive frame.
_SCAN = 0xDA
_ORIENTING = 0xE1  # This segment holds Exif or XMP data, either of which may rotate the image.


def plain_shape(data: bytearray) -> tuple[int, int, int] | None:
    """Return (H, W, bands) of an 8-bit grey or RGB JPEG that has no orientation to apply.

    For every other file, including a damaged one, return None so that Pillow examines it.
    """
    shape, position = None, 2
    while position + 10 <= len(data):
        lead, marker, length = struct.unpack_from(">BBH", data, position)
        if lead != 0xFF or marker in (_ORIENTING, 0xFF) or length < 2:
            return None
        if marker == _SCAN:
            return shape
        if marker in _FRAMES:
            bits, height, width, bands = struct.unpack_from(">BHHB", data, position + 4)
            is_plain = bits == 8 and bands in (1, 3) and height * width
            shape = (height, width, bands) if is_plain else None
        position += 2 + length
    return None
