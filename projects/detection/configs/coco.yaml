# Faster R-CNN with a ResNet-50 feature pyramid on COCO 2017, for eight GPUs. It has the usual
# schedule of 90,000 steps of 16 images. UNTRAINED: this recipe has never been run on COCO, so it
# has no result.
PLUGINS: [detection]
TASK: {NAME: detection}
MODEL:
  NAME: faster_rcnn
  ARGS: {backbone: torchvision/resnet50.IMAGENET1K_V1}
DATASETS: {TRAIN: coco_2017_train, TEST: coco_2017_val}
INPUT:
  SIZE: [800, 1333]
  AUGMENTATIONS:
    - {NAME: RandomShortestSize, ARGS: {min_size: [640, 672, 704, 736, 768, 800], max_size: 1333}}
    - RandomHorizontalFlip
DATALOADER:
  SAMPLER: {NAME: grouped, ARGS: {by: aspect_ratios}}
SOLVER:
  OPTIMIZER: {NAME: sgd, ARGS: {momentum: 0.9, nesterov: false}}
  SCHEDULER: {NAME: multistep, ARGS: {milestones: [60000, 80000]}}
  FREEZE: [backbone.body.conv1, backbone.body.layer1]
  BASE_LR: 0.02
  WEIGHT_DECAY: 1e-4
  WARMUP: 1000
  IMS_PER_BATCH: 16
  MAX_ITER: 90000
  CHECKPOINT_PERIOD: 30min
  AMP: {ENABLED: true}
TEST: {EVAL_PERIOD: 10000}
CUDA: {BENCHMARK: false}
