"""Networks F(x, sigma, condition). Any registered model with that signature works too."""

from toolkit.modeling import MODEL_REGISTRY

from .hourglass import Hourglass
from .transformer import DiffusionTransformer
from .unet import DiffusionUNet

MODEL_REGISTRY.register(DiffusionUNet, name="diffusion_unet")
MODEL_REGISTRY.register(DiffusionTransformer, name="diffusion_transformer")
MODEL_REGISTRY.register(Hourglass, name="hourglass")
