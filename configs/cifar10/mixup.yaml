# The CIFAR-10 baseline with Mixup.
_BASE_: baseline.yaml
INPUT:
  AUGMENTATIONS:
    - {NAME: random_crop, ARGS: {padding: 4}}
    - horizontal_flip
    - {NAME: mixup, ARGS: {alpha: 1.0}}
