# Five network calls on Fashion-MNIST, sized for a CPU. Train diffusion/fashion_mnist first.
# The paper's objective, with paired samples and rates of our own.
_BASE_: base.yaml
HSIVI:
  TEACHER: {NAME: karras, ARGS: {checkpoint: output/diffusion/fashion_mnist/model_final.pth}}
  GAMMA_PER_LAYER: true
  ANTITHETIC: true
  F_LEARNING_TIMES: 5
  F_LR: 5e-4
  F_SCHEDULER: {NAME: hsivi_cosine, ARGS: {warmup: 50, decay: 0.1, period: 100%}}
  DDIM_STEPS: [5, 10]
SOLVER:
  SCHEDULER: {NAME: hsivi_cosine, ARGS: {warmup: 100, decay: 0.1, period: 100%}}
  BASE_LR: 4e-5
  LR_MULTIPLIERS: {log_gamma: 30}
  IMS_PER_BATCH: 16
  MAX_ITER: 1200
  CHECKPOINT_PERIOD: 25%
DATASETS: {TEST: [fashion_mnist_test]}
TEST: {EVAL_PERIOD: 25%, IMS_PER_BATCH: 50}
SAMPLING: {EVAL_COUNT: 1000}
DEMO: {PERIOD: 25%, COUNT: 80}
FID:
  EXTRACTOR: {NAME: classifier, ARGS: {checkpoint: output/fashion_mnist/fast/model_final.pth}}
LOG_PERIOD: 100
