# Pre-activation ResNet-110 on CIFAR-10.
_BASE_: resnet.yaml
MODEL: {NAME: preact_resnet, ARGS: {depth: 110}}
