"""The registries of models and losses."""

from toolkit.modeling.pretrained import find_library_model
from toolkit.utils import Registry

#: Entries return an `nn.Module`. They are given `num_classes`, `in_channels` and `image_size` if
#: their signature names them. `timm/NAME` and `torchvision/NAME` reach those libraries' models.
MODEL_REGISTRY = Registry("model", find_library_model, others="timm/NAME and torchvision/NAME")

#: Entries return a callable `(outputs, targets) -> mean loss`. If that mean is not over samples,
#: the callable also has `count(targets) -> Tensor`, the mean's denominator.
LOSS_REGISTRY = Registry("loss", called_with=2)
