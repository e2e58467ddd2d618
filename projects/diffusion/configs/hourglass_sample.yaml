# A small hourglass transformer on the bundled sample of Fashion-MNIST, in minutes on a CPU.
# Result: 4.26 bits per dimension, with LIKELIHOOD.COUNT 20
_BASE_: fashion_mnist.yaml
MODEL:
  NAME: hourglass
  ARGS:
    patch_size: 2
    widths: [32, 64]
    depths: [1, 2]
    windows: [7, 0]
    head_width: 32
    mapping_width: 64
DATASETS: {TRAIN: [fashion_mnist_sample_train], TEST: [fashion_mnist_sample_test]}
SOLVER: {BASE_LR: 8e-3, WARMUP: 50, IMS_PER_BATCH: 16, MAX_ITER: 3500}
SAMPLING: {EVAL_COUNT: 100}
DEMO: {PERIOD: 100%}
FID: {EXTRACTOR: pixels}
