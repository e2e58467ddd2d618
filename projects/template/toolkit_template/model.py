"""An example of a model that a config can name."""

from torch import nn

from toolkit.modeling import MODEL_REGISTRY
from toolkit.utils import Size


@MODEL_REGISTRY.register(name="template_mlp")
class Mlp(nn.Sequential):
    """A perceptron with one hidden layer.

    It maps images (N, C, H, W) to logits (N, `num_classes`). The task supplies the first three
    arguments from the data, and `MODEL.ARGS` can set the others.

    Args:
        num_classes: the number of logits.
        in_channels: the number of channels in an image.
        image_size: the (height, width) of the images, in pixels.
        width: the number of hidden units.
        dropout: the probability of dropout after the hidden layer.
    """

    def __init__(
        self,
        num_classes: int,
        in_channels: int,
        image_size: Size,
        width: int = 64,
        dropout: float = 0.1,
    ) -> None:
        super().__init__(
            nn.Flatten(),
            nn.Linear(in_channels * image_size[0] * image_size[1], width),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Linear(width, num_classes),
        )
