# One epoch of BYOL on CIFAR-10. So short a run needs a quick teacher and a quicker predictor.
_BASE_: simclr.yaml
TASK: {NAME: byol, ARGS: {momentum: 0.9}}
SOLVER: {MAX_EPOCHS: 1, BASE_LR: 2e-3, LR_MULTIPLIERS: {predictor: 5}}
