"""The registries of models and losses."""

from toolkit.utils import Registry

from .pretrained import find_library_model

MODEL_REGISTRY = Registry("model", find_library_model, others="timm/NAME and torchvision/NAME")
"""The models that `MODEL.NAME` can name.

An entry is a class or function that returns an `nn.Module`. An image task passes it `num_classes`,
`in_channels` and `image_size` (height and width in pixels) if its signature names them. The names
`timm/NAME` and `torchvision/NAME` select those libraries' models, which need no registration.
"""

LOSS_REGISTRY = Registry("loss", called_with=2)
"""The losses that `LOSS.NAME` can name.

A loss is a callable that takes `(outputs, targets)` and returns a scalar mean. An entry is a class
or function that returns a loss, or a plain function that is itself the loss. If the mean is not
over samples, the loss must also have a method `count(targets)` that returns the mean's denominator
as a tensor, so that the trainer can weight the chunks of a batch correctly.
"""
