# The settings that the diffusion recipes share. This file names no dataset, so it cannot be run as
# it is.
PLUGINS: [diffusion]
TASK: {NAME: diffusion}
MODEL: {NAME: diffusion_unet}
SOLVER:
  OPTIMIZER: {NAME: adamw, ARGS: {betas: [0.95, 0.999], eps: 1e-6}}
  SCHEDULER: {NAME: constant}
  BASE_LR: 2e-4
  WEIGHT_DECAY: 1e-3
  CLIP_GRAD_NORM: 1
  IMS_PER_BATCH: 64
  CHECKPOINT_PERIOD: 15min
EMA: {ENABLED: true, DECAY: 0.9999, WARMUP: power, POWER: 0.6667}
TEST: {EVAL_PERIOD: 0}
