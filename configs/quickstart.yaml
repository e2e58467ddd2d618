# A small convnet on the bundled sample of Fashion-MNIST, with no download. To train on your own
# images, add:
#   DATASETS.TRAIN photos/train DATASETS.VAL photos/val DATASETS.TEST photos/test
# Result: 89.85% test accuracy
MODEL:
  NAME: convnet
  ARGS: {widths: [16, 32, 64, 64]}
LOSS: {NAME: cross_entropy, ARGS: {label_smoothing: 0.1}}
DATASETS:
  TRAIN: [fashion_mnist_sample_train]
  TEST: [fashion_mnist_sample_test]
INPUT:
  AUGMENTATIONS:
    - {NAME: random_crop, ARGS: {padding: 1}}
    - horizontal_flip
  MAX_AUTO_SIZE: 32  # photos are scaled down, because the model is small
SOLVER:
  OPTIMIZER: {NAME: sgd}
  SCHEDULER: {NAME: linear}
  BASE_LR: 0.1
  WARMUP: 15%
  WEIGHT_DECAY: 1e-3
  CLIP_GRAD_NORM: 1.0  # keeps training stable with other image sizes and in short runs
  IMS_PER_BATCH: 64
  MAX_EPOCHS: 10
TEST: {IMS_PER_BATCH: 250}
