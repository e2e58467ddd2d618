# The diffusion U-Net of the MNIST recipe, widened for CIFAR-10, for a GPU. It has not been trained
# to the end.
_BASE_: mnist.yaml
MODEL:
  ARGS: {channels: [128, 256, 512], self_attention: [1, 2]}
DIFFUSION: {SIGMA_DATA: 0.5}
# Published scores compare 50,000 samples with the training images.
DATASETS: {TRAIN: [cifar10_train], TEST: [cifar10_train]}
SAMPLING: {EVAL_COUNT: 50000}
SOLVER: {IMS_PER_BATCH: 128, MAX_ITER: 400000}
TEST: {EVAL_PERIOD: 50000}
