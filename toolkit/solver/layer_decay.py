"""`SOLVER.LAYER_DECAY`: rates that fall from the last layer to the first (Clark et al., 2020)."""

from collections.abc import Iterator

from torch import nn

_LISTS = (nn.ModuleList, nn.Sequential)


def blocks_of(module: nn.Module) -> Iterator[nn.Module]:
    """The model's blocks: the members of its outermost module lists that have parameters."""
    for child in module.children():
        if not isinstance(module, _LISTS) or isinstance(child, (*_LISTS, nn.ModuleDict)):
            yield from blocks_of(child)
        elif list(child.parameters()):
            yield child


def layer_factors(module: nn.Module, decay: float) -> dict[nn.Parameter, float]:
    """Each parameter's rate factor: 1 in the last layer, `decay` in the one before, and so on.

    As in BEiT, each block is one layer, everything before the blocks is one layer, and everything
    after them is one layer. In a model without lists of blocks, each child module is a layer.
    """
    blocks = list(blocks_of(module)) or list(module.children())
    owners = {p: block for block in reversed(blocks) for p in block.parameters()}
    depths, depth, previous = {}, 0, None
    for parameter in module.parameters():
        depth += owners.get(parameter) is not previous
        depths[parameter], previous = depth, owners.get(parameter)
    return {parameter: decay ** (depth - own) for parameter, own in depths.items()}
