# cifar10_paper.yaml at 15 network calls. Not trained.
_BASE_: cifar10_paper.yaml
HSIVI: {NUM_STEPS: 15, DDIM_STEPS: [15]}
