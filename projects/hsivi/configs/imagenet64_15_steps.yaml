# The ImageNet-64 sampler with 15 network calls. It has not been trained.
_BASE_: imagenet64.yaml
HSIVI: {NUM_STEPS: 15, DDIM_STEPS: [15]}
