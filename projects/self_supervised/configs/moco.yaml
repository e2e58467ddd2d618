# One epoch of MoCo on CIFAR-10. Because the run is so short, the teacher has a low momentum and the
# queue is short.
# Result: 51.2% kNN accuracy, against 43.3% before training
_BASE_: simclr.yaml
TASK: {NAME: moco, ARGS: {momentum: 0.95, queue_size: 1024}}
SOLVER: {MAX_EPOCHS: 1}
