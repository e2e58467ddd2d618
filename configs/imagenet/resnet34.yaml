# ResNet-34 on ImageNet. It has not been trained.
_BASE_: resnet18.yaml
MODEL: {NAME: resnet, ARGS: {depth: 34, stem: imagenet}}
