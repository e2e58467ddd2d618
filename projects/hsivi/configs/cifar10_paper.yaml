# The paper's CIFAR-10 recipe at 10 network calls, with its teacher, for 8 GPUs. Not trained.
# The teacher is a release of ddpm-torch (github.com/tqch/ddpm-torch).
_BASE_: cifar10.yaml
HSIVI:
  TEACHER: {NAME: ddpm_torch, ARGS: {checkpoint: models/cifar10_2040.pt, size: 32}}
