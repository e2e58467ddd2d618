# The ImageNet-64 sampler with 5 network calls, starting from the result of hsivi/imagenet64. It has
# not been trained.
_BASE_: imagenet64.yaml
HSIVI:
  WARM_START: output/hsivi/imagenet64/model_final.pth
  NUM_STEPS: 5
  F_LR: 5e-6
  DDIM_STEPS: [5]
SOLVER: {BASE_LR: 1e-6}
