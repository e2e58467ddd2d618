# 5 network calls, starting from the sampler of cifar10.yaml. Not trained. The paper's launch command
# gives f the rate 8e-7; its other commands give f five times phi's rate, which would be 8e-6.
_BASE_: cifar10.yaml
HSIVI:
  WARM_START: output/hsivi/cifar10/model_final.pth
  NUM_STEPS: 5
  F_LR: 8e-7
  DDIM_STEPS: [5]
SOLVER: {BASE_LR: 1.6e-6}
