# The CIFAR-10 baseline with Random Erasing.
_BASE_: baseline.yaml
INPUT:
  AUGMENTATIONS:
    - {NAME: random_crop, ARGS: {padding: 4}}
    - horizontal_flip
    - {NAME: random_erasing, ARGS: {p: 0.5}}
