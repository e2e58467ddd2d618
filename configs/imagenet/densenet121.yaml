# DenseNet-121 on ImageNet. It has not been trained.
_BASE_: resnet18.yaml
MODEL: {NAME: densenet, ARGS: {depth: 121, stem: imagenet}}
