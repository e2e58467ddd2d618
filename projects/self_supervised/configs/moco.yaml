# One epoch of MoCo on CIFAR-10. So short a run needs a quick teacher and a short queue.
_BASE_: simclr.yaml
TASK: {NAME: moco, ARGS: {momentum: 0.95, queue_size: 1024}}
SOLVER: {MAX_EPOCHS: 1}
