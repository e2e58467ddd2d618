# One epoch of MoCo on CIFAR-10.
# Result: 50.8% kNN accuracy, against 43.3% before training
_BASE_: simclr.yaml
TASK: {NAME: moco}
SOLVER: {MAX_EPOCHS: 1}
