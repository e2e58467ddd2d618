"""A first layer that whitens the patches of its images."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class PatchWhitening(nn.Module):
    """A convolution with fixed filters that decorrelate the training data, and a trained bias.

    Its filters are the eigenvectors of the second moments of the images' patches, scaled to give
    outputs of unit size, together with their negatives. With the negatives, an activation function
    after this layer loses no information. The trainer sets the filters before the first step.

    It maps images (N, C, H, W) to (N, 2 · C · size², H − size + 1, W − size + 1).

    Args:
        in_channels: the number of channels in an image.
        size: the side of a patch, in pixels.
        eps: added to each eigenvalue. It limits how much the faintest patterns are amplified.

    Attributes:
        out_channels: the number of output channels.
    """

    def __init__(self, in_channels: int, size: int = 2, eps: float = 5e-4) -> None:
        super().__init__()
        self.size = size
        self.eps = eps
        self.out_channels = 2 * in_channels * size**2
        # Until it has seen data, the layer passes each value of a patch through unchanged.
        identity = torch.eye(self.out_channels // 2).view(-1, in_channels, size, size)
        self.filters = nn.Buffer(torch.cat([identity, -identity]))
        self.is_fitted = nn.Buffer(torch.tensor(False))
        self.bias = nn.Parameter(torch.zeros(self.out_channels))

    def initialize_from_data(self, images: Tensor) -> None:
        """Set the filters from normalised training images (N, C, H, W), unless they are set."""
        if self.is_fitted:  # The layers after this one may have been trained on its outputs.
            return
        self.is_fitted.fill_(True)
        moments = torch.zeros((), dtype=torch.float64)
        count = 0
        for image in images.cpu():
            patches = functional.unfold(image, self.size).double()
            moments = moments + patches @ patches.T
            count += patches.shape[1]
        values, vectors = torch.linalg.eigh(moments / count)
        whitening = (vectors / (values + self.eps).sqrt()).T
        self.filters.copy_(torch.cat([whitening, -whitening]).view_as(self.filters))

    def forward(self, images: Tensor) -> Tensor:
        return functional.conv2d(images, self.filters, self.bias)
