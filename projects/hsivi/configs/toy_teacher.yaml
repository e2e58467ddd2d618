# A Karras diffusion model of a toy set of points, as the teacher for hsivi/toy. Choose the set with
# DATASETS.TRAIN.0.ARGS.distribution.
_BASE_: diffusion/base
PLUGINS: [hsivi]
TASK: {NAME: toy_diffusion}
MODEL: {NAME: point_mlp}
DIFFUSION:
  DENSITY: {NAME: lognormal, ARGS: {mean: -0.5, std: 1.4}}
DATASETS: {TRAIN: [{NAME: toy_points, ARGS: {distribution: moons, count: 1000000, seed: 1}}]}
SOLVER:
  OPTIMIZER: {ARGS: {betas: [0.9, 0.99]}}
  SCHEDULER: {NAME: cosine}
  BASE_LR: 1e-2
  WARMUP: 100
  IMS_PER_BATCH: 1024
  MAX_ITER: 4000
TEST: {IMS_PER_BATCH: 5000}
SAMPLING: {STEPS: 30}
DEMO: {PERIOD: 100%, COUNT: 10000}
LOG_PERIOD: 500
