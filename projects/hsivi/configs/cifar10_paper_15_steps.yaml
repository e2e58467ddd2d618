# The paper's CIFAR-10 sampler with 15 network calls. It has not been trained.
_BASE_: cifar10_paper.yaml
HSIVI: {NUM_STEPS: 15, DDIM_STEPS: [15]}
