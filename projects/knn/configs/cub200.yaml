# A ResNet-50 fine-tuned on CUB-200-2011, with the settings of nn-revisit. It has not been trained.
# The recipes of the other three datasets build on this one.
_BASE_: finetune.yaml
MODEL: {NAME: torchvision/resnet50.imagenet1k_v1}
DATASETS:
  TRAIN: [cub200_train]
  TEST: [cub200_test]
  VAL_FRACTION: 0.1
INPUT:
  SIZE: 224
  CROP_FRACTION: 0.875
  AUGMENTATIONS:
    - {NAME: Resize, ARGS: {size: 256}}
    - RandomCrop
    - horizontal_flip
SOLVER:
  OPTIMIZER: {NAME: sgd, ARGS: {nesterov: false}}
  BASE_LR: 0.00375
  WEIGHT_DECAY: 0.01
  IMS_PER_BATCH: 384
  MAX_EPOCHS: 300
  WARMUP: 5ep
