# A class-conditional diffusion U-Net on Fashion-MNIST, sized for a CPU. Train fashion_mnist/fast
# first, because that classifier scores the samples.
# Result: FID 17.6, and 92.6% of samples in the requested class (both judged by fashion_mnist/fast)
_BASE_: base.yaml
MODEL:
  ARGS: {channels: [32, 64], depths: [1, 2], self_attention: [], patch_size: 2, mapping_width: 64}
DIFFUSION:
  CLASS_CONDITIONAL: true
  DENSITY: {NAME: lognormal, ARGS: {mean: -0.4, std: 1.2}}
DATASETS: {TRAIN: [fashion_mnist_train], TEST: [fashion_mnist_test]}
SOLVER:
  OPTIMIZER: {ARGS: {betas: [0.9, 0.99]}}
  SCHEDULER: {NAME: linear}
  BASE_LR: 4e-3
  WEIGHT_DECAY: 0.01
  WARMUP: 100
  IMS_PER_BATCH: 32
  MAX_ITER: 5000
  CHECKPOINT_PERIOD: 20%
TEST: {IMS_PER_BATCH: 50}
SAMPLING: {STEPS: 15, GUIDANCE: 2, EVAL_COUNT: 1000}
DEMO: {PERIOD: 25%, COUNT: 80}
FID:
  EXTRACTOR: {NAME: classifier, ARGS: {checkpoint: output/fashion_mnist/fast/model_final.pth}}
LOG_PERIOD: 100
