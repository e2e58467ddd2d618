# Three numbers of labels, two losses and five seeds, on the features of knn/cifar10_features.
CONFIG: ../features.yaml
SET:
  DATASETS.TRAIN: [output/knn/cifar10_features/cifar10_test/features.npz]
  TENSORBOARD.ENABLED: false
CASES:
  - {SEED: 0, DATASETS.SPLIT_SEED: 0}
  - {SEED: 1, DATASETS.SPLIT_SEED: 1}
  - {SEED: 2, DATASETS.SPLIT_SEED: 2}
  - {SEED: 3, DATASETS.SPLIT_SEED: 3}
  - {SEED: 4, DATASETS.SPLIT_SEED: 4}
GRID:
  KNN.PER_CLASS: [5, 20, 100]
  LOSS.NAME: [knn_reg, cross_entropy]
