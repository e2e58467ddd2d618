"""The built-in image classifiers. Each takes any number of channels and any image shape."""

from toolkit.modeling.zoo.airbench import airbench
from toolkit.modeling.zoo.convnet import convnet
from toolkit.modeling.zoo.densenet import densenet
from toolkit.modeling.zoo.preact_resnet import preact_resnet, se_resnet, wrn
from toolkit.modeling.zoo.pyramidnet import pyramidnet
from toolkit.modeling.zoo.resnet import resnet, resnext
from toolkit.modeling.zoo.shake_shake import shake_shake
from toolkit.modeling.zoo.vgg import vgg

__all__ = [
    "airbench",
    "convnet",
    "densenet",
    "preact_resnet",
    "pyramidnet",
    "resnet",
    "resnext",
    "se_resnet",
    "shake_shake",
    "vgg",
    "wrn",
]
