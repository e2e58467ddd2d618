# ResNeXt-50 32x4d on ImageNet. It has not been trained.
_BASE_: resnet18.yaml
MODEL: {NAME: resnext, ARGS: {depth: 50, cardinality: 32, group_width: 4, stem: imagenet}}
