# VGG-16 with BatchNorm on ImageNet. It has not been trained.
_BASE_: resnet18.yaml
MODEL: {NAME: vgg, ARGS: {depth: 16, stem: imagenet}}
SOLVER: {BASE_LR: 0.01, WEIGHT_DECAY: 5e-4, ACCUMULATION_STEPS: 8}
