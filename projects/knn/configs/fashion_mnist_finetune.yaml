# A ResNet-18 fine-tuned on 10 labelled images of each Fashion-MNIST class, with a kNN.
# Result: accuracy 46.2% (classifier) and 55.0% (kNN and mixture) on the first 1,024 test images
_BASE_: finetune.yaml
KNN: {PER_CLASS: 10}
DATASETS:
  TRAIN: [fashion_mnist_train]
  TEST: [fashion_mnist_test]
INPUT: {SIZE: 96, CROP_FRACTION: 1.0}
