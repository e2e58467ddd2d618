# The linear recipe with 10 labelled images of each Fashion-MNIST class, enlarged to 96×96.
_BASE_: linear.yaml
KNN: {PER_CLASS: 10}
DATASETS:
  TRAIN: [fashion_mnist_train]
  TEST: [fashion_mnist_test]
INPUT: {SIZE: 96, CROP_FRACTION: 1.0}
