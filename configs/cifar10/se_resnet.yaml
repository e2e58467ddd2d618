# Pre-activation ResNet-110 with squeeze-and-excitation on CIFAR-10.
_BASE_: resnet.yaml
MODEL:
  NAME: se_resnet
  ARGS: {depth: 110, first_relu: false, last_norm: true, preact_stages: [true, false, false]}
