# The CIFAR-10 sampler with 5 network calls, starting from the result of hsivi/cifar10. It has not
# been trained. The paper's launch command gives f the learning rate 8e-7, which is used here. The
# paper's other commands give f five times the rate of phi, which would be 8e-6.
_BASE_: cifar10.yaml
HSIVI:
  WARM_START: output/hsivi/cifar10/model_final.pth
  NUM_STEPS: 5
  F_LR: 8e-7
  DDIM_STEPS: [5]
SOLVER: {BASE_LR: 1.6e-6}
