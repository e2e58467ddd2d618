# ResNet-50 on ImageNet, with the classic 90-epoch schedule. Meant for --num-gpus 8.
MODEL: {NAME: resnet, ARGS: {depth: 50, stem: imagenet}}
DATASETS:
  TRAIN: [imagenet_train]
  TEST: [imagenet_val]
INPUT:
  AUGMENTATIONS: [random_resized_crop, horizontal_flip]
SOLVER:
  OPTIMIZER: {NAME: sgd, ARGS: {momentum: 0.9, nesterov: true}}
  SCHEDULER: {NAME: multistep, ARGS: {milestones: [30ep, 60ep, 80ep], gamma: 0.1}}
  BASE_LR: 0.1
  WEIGHT_DECAY: 1e-4
  IMS_PER_BATCH: 256
  MAX_EPOCHS: 90
  CHECKPOINT_PERIOD: 15min
  AMP: {ENABLED: true}
TEST: {IMS_PER_BATCH: 128}
LOG_PERIOD: 100
