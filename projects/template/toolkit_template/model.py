"""A model."""

from torch import nn

from toolkit.modeling import MODEL_REGISTRY


@MODEL_REGISTRY.register(name="template_mlp")
class Mlp(nn.Sequential):
    """A perceptron with one hidden layer."""

    def __init__(
        self,
        num_classes: int,  # these three come from the data
        in_channels: int,
        image_size: tuple[int, int],
        width: int = 64,  # these come from MODEL.ARGS
        dropout: float = 0.1,
    ) -> None:
        super().__init__(
            nn.Flatten(),
            nn.Linear(in_channels * image_size[0] * image_size[1], width),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Linear(width, num_classes),
        )
