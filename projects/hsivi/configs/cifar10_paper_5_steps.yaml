# 5 network calls, starting from the sampler of cifar10_paper.yaml. Not trained. On f's rate, see
# cifar10_5_steps.yaml.
_BASE_: cifar10_paper.yaml
HSIVI:
  WARM_START: output/hsivi/cifar10_paper/model_final.pth
  NUM_STEPS: 5
  F_LR: 8e-7
  DDIM_STEPS: [5]
SOLVER: {BASE_LR: 1.6e-6}
