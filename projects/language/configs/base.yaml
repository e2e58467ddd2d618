# The settings that the language recipes share.
PLUGINS: [language]
DATALOADER:
  SAMPLER: grouped
  NUM_WORKERS: 0  # a batch is a few slices of the token cache
SOLVER:
  OPTIMIZER: {NAME: adamw}
  WEIGHT_DECAY: 0.01
  DECAY_NORMS_AND_BIASES: false
  CLIP_GRAD_NORM: 1.0
  WARMUP: 10%
