# Fine-tuning on the data of fashion_mnist.yaml.
_BASE_: finetune.yaml
KNN: {PER_CLASS: 10}
DATASETS:
  TRAIN: [fashion_mnist_train]
  TEST: [fashion_mnist_test]
INPUT: {SIZE: 96, CROP_FRACTION: 1.0}
