# The backbone of the self-supervised CIFAR-10 recipes, fine-tuned on your own images.
#   toolkit train --config-file self_supervised/finetune DATASETS.TRAIN photos/train \
#       MODEL.WEIGHTS output/self_supervised/simclr/model_final.pth
_BASE_: finetune
MODEL:
  NAME: convnet
  ARGS: {widths: [32, 64, 128, 256], pool_after: [1, 2, 3], neck: average}
INPUT: {SIZE: 32}
