# Label budgets and draws, on the features that knn/cifar10_features stores.
CONFIG: ../features.yaml
SET:
  DATASETS.TRAIN: [output/knn/cifar10_features/cifar10_test/features.npz]
  TENSORBOARD.ENABLED: false
GRID:
  KNN.PER_CLASS: [5, 20, 100]
  LOSS.NAME: [knn_reg, cross_entropy]
  DATASETS.SPLIT_SEED: [0, 1, 2, 3, 4]
