# Pre-activation ResNet-20 with Cutout on Fashion-MNIST, for 200 epochs. Meant for a GPU.
_BASE_: ../cifar10/cutout.yaml
DATASETS:
  TRAIN: [fashion_mnist_train]
  TEST: [fashion_mnist_test]
