# PyramidNet-200 with α = 300 on ImageNet. It has not been trained.
_BASE_: resnet18.yaml
MODEL: {NAME: pyramidnet, ARGS: {depth: 200, alpha: 300, stem: imagenet}}
SOLVER:
  SCHEDULER: {NAME: multistep, ARGS: {milestones: [60ep, 90ep, 105ep], gamma: 0.1}}
  BASE_LR: 0.05
  IMS_PER_BATCH: 128
  MAX_EPOCHS: 120
