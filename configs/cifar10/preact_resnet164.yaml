# Pre-activation ResNet-164, with bottlenecks, on CIFAR-10.
_BASE_: resnet.yaml
MODEL: {NAME: preact_resnet, ARGS: {depth: 164, bottleneck: true}}
