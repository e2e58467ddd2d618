# VGG-16 with BatchNorm and one linear layer on CIFAR-10.
_BASE_: resnet.yaml
MODEL: {NAME: vgg, ARGS: {depth: 16}}
