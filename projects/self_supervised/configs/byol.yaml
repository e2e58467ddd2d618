# One epoch of BYOL on CIFAR-10.
# Result: 43.7% kNN accuracy, against 43.3% before training
_BASE_: simclr.yaml
TASK: {NAME: byol}
SOLVER: {MAX_EPOCHS: 1}
