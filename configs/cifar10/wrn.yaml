# WRN-28-10 on CIFAR-10.
_BASE_: resnet.yaml
MODEL: {NAME: wrn, ARGS: {depth: 28, widening: 10}}
SOLVER:
  SCHEDULER: {NAME: multistep, ARGS: {milestones: [30%, 60%, 80%], gamma: 0.2}}
  WEIGHT_DECAY: 5e-4
  IMS_PER_BATCH: 64
  MAX_EPOCHS: 200
