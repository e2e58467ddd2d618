# celeba64.yaml at 15 network calls. Not trained.
_BASE_: celeba64.yaml
HSIVI: {NUM_STEPS: 15, DDIM_STEPS: [15]}
