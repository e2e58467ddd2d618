# The CIFAR-10 baseline with CutMix.
_BASE_: baseline.yaml
INPUT:
  AUGMENTATIONS:
    - {NAME: random_crop, ARGS: {padding: 4}}
    - horizontal_flip
    - {NAME: cutmix, ARGS: {alpha: 1.0}}
