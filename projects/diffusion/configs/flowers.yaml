# k-diffusion's hourglass transformer on Oxford Flowers at 256×256, for a GPU. It has 22.4 million
# parameters, and has not been trained. The batch size and the run's length are our own guesses.
_BASE_: base.yaml
MODEL:
  NAME: hourglass
  ARGS:
    patch_size: 4
    widths: [128, 256, 512]
    depths: [2, 2, 4]
    windows: [8, 8, 0]
    dropout: [0, 0, 0.1]
DIFFUSION:
  SIGMA_DATA: 0.5
  SIGMA_MAX: 160
  WEIGHTING: soft-min-snr
  DENSITY: cosine_interpolated
DATASETS:
  TRAIN: &flowers
    - {NAME: huggingface, ARGS: {path: nelorth/oxford-flowers, split: train, image: image}}
  TEST: *flowers
INPUT: {SIZE: 256, CHANNELS: 3, INTERPOLATION: bicubic}
SOLVER:
  OPTIMIZER: {ARGS: {betas: [0.9, 0.95]}}
  BASE_LR: 5e-4
  IMS_PER_BATCH: 32
  MAX_ITER: 200000
  AMP: {ENABLED: true}
EMA: {POWER: 0.75}
TEST: {EVAL_PERIOD: 10000, IMS_PER_BATCH: 32}
SAMPLING: {SAMPLER: {NAME: dpmpp_2m, ARGS: {form: heun}}, EVAL_COUNT: 2000}
DEMO: {PERIOD: 1000, COUNT: 16}
LOG_PERIOD: 100
