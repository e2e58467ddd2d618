# A kNN, a linear probe and their mixture, on 10 labelled images of each Fashion-MNIST class. The
# images are enlarged to 96×96.
# Result: test accuracy 68.4% (probe), 66.3% (kNN) and 68.0% (mixture), means of three draws
_BASE_: linear.yaml
KNN: {PER_CLASS: 10}
DATASETS:
  TRAIN: [fashion_mnist_train]
  TEST: [fashion_mnist_test]
INPUT: {SIZE: 96, CROP_FRACTION: 1.0}
