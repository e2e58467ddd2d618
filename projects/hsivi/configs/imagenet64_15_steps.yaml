# imagenet64.yaml at 15 network calls. Not trained.
_BASE_: imagenet64.yaml
HSIVI: {NUM_STEPS: 15, DDIM_STEPS: [15]}
