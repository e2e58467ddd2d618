# ResNet-18 on ImageNet, for 90 epochs. Meant for --num-gpus 8. It has not been trained.
_BASE_: resnet50.yaml
MODEL: {NAME: resnet, ARGS: {depth: 18, stem: imagenet}}
SOLVER:
  SCHEDULER: {NAME: multistep, ARGS: {milestones: [30ep, 60ep], gamma: 0.1}}
