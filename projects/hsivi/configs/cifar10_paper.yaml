# The paper's HSIVI sampler for CIFAR-10 with 10 network calls and the paper's teacher, for 8 GPUs.
# It has not been trained. The teacher is a release of ddpm-torch (github.com/tqch/ddpm-torch).
_BASE_: cifar10.yaml
HSIVI:
  TEACHER: {NAME: ddpm_torch, ARGS: {checkpoint: models/cifar10_2040.pt, size: 32}}
