# Shake-shake-26 2x32d on CIFAR-10.
_BASE_: resnet.yaml
MODEL: {NAME: shake_shake, ARGS: {depth: 26, width: 32}}
SOLVER:
  SCHEDULER: {NAME: cosine, ARGS: {min_factor: 0}}
  BASE_LR: 0.2
  MAX_EPOCHS: 1800
