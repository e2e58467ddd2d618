"""Moving boxes between an image's stored pixels and the upright image that a viewer shows."""

from torch import Tensor

# For each EXIF orientation: whether stored pixels are transposed to make them upright, and then
# whether they are mirrored from left to right, and from top to bottom.
_STEPS = {
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}


def turns(orientation: object) -> bool:
    """Whether this EXIF orientation makes a viewer rotate or mirror the stored pixels."""
    return orientation in _STEPS


def swaps_sides(orientation: int) -> bool:
    return turns(orientation) and _STEPS[orientation][0]


def to_upright(boxes: Tensor, orientation: int, size: tuple[int, int]) -> Tensor:
    """Corners (N, 4) on the stored pixels, moved onto the upright image of `size` (H, W)."""
    if not turns(orientation):
        return boxes
    transposed, across, down = _STEPS[orientation]
    return mirror(boxes[:, [1, 0, 3, 2]] if transposed else boxes, size, across, down)


def to_stored(boxes: Tensor, orientation: int, size: tuple[int, int]) -> Tensor:
    """The reverse of `to_upright`. `size` is still the upright image's."""
    if not turns(orientation):
        return boxes
    transposed, across, down = _STEPS[orientation]
    boxes = mirror(boxes, size, across, down)
    return boxes[:, [1, 0, 3, 2]] if transposed else boxes


def mirror(boxes: Tensor, size: tuple[int, int], across: bool = True, down: bool = False) -> Tensor:
    """Mirror corners (N, 4) in an image of `size` (H, W), left to right, top to bottom or both."""
    mirrored = boxes.clone()
    if across:
        mirrored[:, 0::2] = size[1] - boxes[:, 0::2].flip(1)
    if down:
        mirrored[:, 1::2] = size[0] - boxes[:, 1::2].flip(1)
    return mirrored
