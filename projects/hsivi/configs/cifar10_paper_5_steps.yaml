# The paper's CIFAR-10 sampler with 5 network calls, starting from the result of
# hsivi/cifar10_paper. It has not been trained. cifar10_5_steps.yaml explains the learning rate of
# f.
_BASE_: cifar10_paper.yaml
HSIVI:
  WARM_START: output/hsivi/cifar10_paper/model_final.pth
  NUM_STEPS: 5
  F_LR: 8e-7
  DDIM_STEPS: [5]
SOLVER: {BASE_LR: 1.6e-6}
