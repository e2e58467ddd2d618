# The CIFAR-10 baseline with Cutout.
_BASE_: baseline.yaml
INPUT:
  AUGMENTATIONS:
    - {NAME: random_crop, ARGS: {padding: 4}}
    - horizontal_flip
    - {NAME: cutout, ARGS: {size: 16}}
