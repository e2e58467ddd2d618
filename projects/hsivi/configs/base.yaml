# The settings that the HSIVI recipes share, which are the paper's optimizers. SOLVER applies to the
# network phi, and HSIVI.F_* to the network f.
PLUGINS: [hsivi]
TASK: {NAME: hsivi}
MODEL: {NAME: ""}  # the networks are copies of the teacher
SOLVER:
  OPTIMIZER: {NAME: amsgrad}
  SCHEDULER: {NAME: hsivi_stepped}
  BASE_LR: 1.6e-5
  CLIP_GRAD_NORM: 1
  MAX_ITER: 200000
  CHECKPOINT_PERIOD: 15min
EMA: {ENABLED: true, DECAY: 0.999, WARMUP: ratio}
TEST: {EVAL_PERIOD: 0}
LOG_PERIOD: 500
