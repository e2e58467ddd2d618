# The benchmarks' work, with the default hooks and writers on.
PLUGINS: [dev.benchmarks.plugin]
MODEL: bench_model
DATASETS: {TRAIN: bench_images}
INPUT:
  AUGMENTATIONS: [{NAME: random_crop, ARGS: {padding: 4}}, horizontal_flip]
SOLVER: {SCHEDULER: constant, BASE_LR: 0.01, WEIGHT_DECAY: 5e-4, MAX_ITER: 1e9}
HOOKS: [bench_clock]
