# The CelebA-64 sampler with 15 network calls. It has not been trained.
_BASE_: celeba64.yaml
HSIVI: {NUM_STEPS: 15, DDIM_STEPS: [15]}
