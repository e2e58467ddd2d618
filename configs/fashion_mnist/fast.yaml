# A small convnet on all of Fashion-MNIST, in under two minutes on two CPU cores. A run this short
# needs no augmentation.
# Result: 92.55% test accuracy
MODEL:
  NAME: convnet
  ARGS: {widths: [16, 16, 48, 48, 48], pool_after: [1, 3]}
LOSS: {NAME: cross_entropy, ARGS: {label_smoothing: 0.1}}
DATASETS:
  TRAIN: [fashion_mnist_train]
  TEST: [fashion_mnist_test]
SOLVER:
  OPTIMIZER: {NAME: sgd}
  SCHEDULER: {NAME: linear}
  BASE_LR: 0.1
  WARMUP: 15%
  WEIGHT_DECAY: 5e-4
  DECAY_NORMS_AND_BIASES: false
  IMS_PER_BATCH: 64
  MAX_EPOCHS: 3
TEST: {EVAL_PERIOD: 0, IMS_PER_BATCH: 250}
LOG_PERIOD: 100
