# A wider convnet on all of Fashion-MNIST, in about a quarter of an hour on one CPU core.
# Result: 93.81% test accuracy
_BASE_: fast.yaml
MODEL:
  ARGS: {widths: [32, 32, 64, 64, 64]}
INPUT:
  AUGMENTATIONS:
    - {NAME: random_crop, ARGS: {padding: 1}}
    - horizontal_flip
SOLVER: {BASE_LR: 0.08, MAX_EPOCHS: 12}
TEST: {FLIP: true}
