# SimCLR with a tiny convnet on bundled images, in seconds. TASK.NAME may name any of the project's
# methods.
_BASE_: base.yaml
MODEL:
  NAME: convnet
  ARGS: {widths: [8, 16, 32], neck: average}
DATASETS:
  TRAIN: [fashion_mnist_sample_train]
  TEST: [fashion_mnist_sample_test]
VIEWS: {SIZE: 20, SMALL_COUNT: 1, SMALL_SIZE: 12, SMALL_SCALE: [0.1, 0.4]}
SOLVER: {BASE_LR: 4e-3, IMS_PER_BATCH: 32, MAX_ITER: 40}
TEST: {EVAL_PERIOD: 0, IMS_PER_BATCH: 100, MAX_BATCHES: 3}
LOG_PERIOD: 10
