# One epoch of BYOL on CIFAR-10. Because the run is so short, the teacher has a low momentum and the
# predictor a high learning rate.
# Result: 45.0% kNN accuracy, against 43.3% before training
_BASE_: simclr.yaml
TASK: {NAME: byol, ARGS: {momentum: 0.9}}
SOLVER: {MAX_EPOCHS: 1, BASE_LR: 2e-3, LR_MULTIPLIERS: {predictor: 5}}
