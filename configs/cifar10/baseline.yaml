# Pre-activation ResNet-20 on CIFAR-10: the baseline of the augmentation and large-batch recipes.
_BASE_: resnet.yaml
MODEL: {NAME: preact_resnet, ARGS: {depth: 20}}
SOLVER:
  SCHEDULER: {NAME: cosine, ARGS: {min_factor: 0}}
  BASE_LR: 0.2
  MAX_EPOCHS: 200
