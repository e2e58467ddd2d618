# A ResNet-50's features of CIFAR-10, stored for knn/sweeps/cifar10_labels to train on. It takes 200
# training images of each class and the first 2,000 test images, enlarged to 128×128.
_BASE_: knn_only.yaml
KNN: {PER_CLASS: 200, POOL: avg, SAVE_FEATURES: true}
MODEL: {NAME: timm/resnet50.a1_in1k}
DATASETS:
  TRAIN: [cifar10_train]
  TEST: [cifar10_test]
INPUT: {SIZE: 128, CROP_FRACTION: 1.0}
TEST: {IMS_PER_BATCH: 20, MAX_BATCHES: 100}
