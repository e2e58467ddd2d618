# A tiny convnet with the kNN-weighted loss on bundled images, in seconds.
PLUGINS: [knn]
TASK: {NAME: knn}
KNN: {TRAIN_TYPE: finetune, PER_CLASS: 20, K: [1, 4, 16], TEMPERATURE: [0.01, 0.1, 1.0]}
MODEL:
  NAME: convnet
  ARGS: {widths: [8, 16, 32], neck: average}
LOSS: {NAME: knn_reg}
DATASETS:
  TRAIN: [fashion_mnist_sample_train]
  TEST: [fashion_mnist_sample_test]
  VAL_FRACTION: 0.2
INPUT: {AUGMENTATIONS: [horizontal_flip]}
SOLVER: {BASE_LR: 0.05, IMS_PER_BATCH: 32, MAX_EPOCHS: 4}
TEST: {IMS_PER_BATCH: 100, MAX_BATCHES: 3}
LOG_PERIOD: 5
