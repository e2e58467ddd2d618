# SimCLR with a small convnet on CIFAR-10, sized for two CPU cores. The settings of this recipe
# and of those that build on it are from self_supervised/sweeps/settings.
# Result: 68.3% kNN accuracy, against 43.3% before training
_BASE_: base.yaml
TASK: {NAME: simclr, ARGS: {temperature: 0.1}}
MODEL:
  NAME: convnet
  ARGS: {widths: [32, 64, 128, 256], pool_after: [1, 2, 3], neck: average}
DATASETS:
  TRAIN: [cifar10_train]
  TEST: [cifar10_test]
VIEWS: {SIZE: 24}
INPUT:
  AUGMENTATIONS:
    - {NAME: random_resized_crop, ARGS: {scale: [0.3, 1.0]}}
    - horizontal_flip
    - color_jitter
    - random_grayscale
SOLVER: {BASE_LR: 2e-3, IMS_PER_BATCH: 128, MAX_EPOCHS: 12}
TEST: {EVAL_FIRST: true, EVAL_PERIOD: 0, IMS_PER_BATCH: 128}
LOG_PERIOD: 50
