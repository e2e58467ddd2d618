# ResNet-110 on CIFAR-10. The other CIFAR recipes build on this one.
MODEL: {NAME: resnet, ARGS: {depth: 110}}
DATASETS:
  TRAIN: [cifar10_train]
  TEST: [cifar10_test]
INPUT:
  AUGMENTATIONS:
    - {NAME: random_crop, ARGS: {padding: 4}}
    - horizontal_flip
SOLVER:
  OPTIMIZER: {NAME: sgd, ARGS: {momentum: 0.9, nesterov: true}}
  SCHEDULER: {NAME: multistep, ARGS: {milestones: [50%, 75%], gamma: 0.1}}
  BASE_LR: 0.1
  WEIGHT_DECAY: 1e-4
  IMS_PER_BATCH: 128
  MAX_EPOCHS: 160
TEST: {IMS_PER_BATCH: 256}
LOG_PERIOD: 100
