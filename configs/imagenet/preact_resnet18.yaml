# Pre-activation ResNet-18 on ImageNet. It has not been trained.
_BASE_: resnet18.yaml
MODEL: {NAME: preact_resnet, ARGS: {depth: 18, stem: imagenet}}
