# The CelebA-64 sampler with 5 network calls, starting from the result of hsivi/celeba64. It has not
# been trained.
_BASE_: celeba64.yaml
HSIVI:
  WARM_START: output/hsivi/celeba64/model_final.pth
  NUM_STEPS: 5
  F_LR: 5e-6
  DDIM_STEPS: [5]
SOLVER: {BASE_LR: 1e-6}
