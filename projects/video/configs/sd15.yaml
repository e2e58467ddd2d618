# Temporal layers for Stable Diffusion 1.5 on your own clips, for a GPU. The base model may be the
# inpainting or the text-to-image one.
#   toolkit video-encode VIDEOS CACHE --base BASE
#   toolkit train --config-file video/sd15 VIDEO.BASE BASE DATASETS.TRAIN CACHE
PLUGINS: [video]
TASK: {NAME: video}
MODEL:
  NAME: inflated_unet
  CHECKPOINT_ACTIVATIONS: [ResnetBlock2D, Transformer2DModel]
VIDEO:
  FRAMES: 24
  SAMPLE: {CLIPS: 2, STEPS: 20, GUIDANCE: 15}  # with DPM-Solver
DATASETS: {TRAIN: [], TEST: []}
SOLVER:
  OPTIMIZER: {NAME: adamw}
  SCHEDULER: {NAME: flat_cosine, ARGS: {decay: 0}}
  BASE_LR: 1e-4
  WEIGHT_DECAY: 0.01
  IMS_PER_BATCH: 1  # over all processes: raise it with --num-gpus
  MAX_EPOCHS: 2
  WARMUP: 10%
  WARMUP_FACTOR: 0
  CLIP_GRAD_NORM: 1.0
  CHECKPOINT_PERIOD: 30min
  AMP: {ENABLED: true}
CHECKPOINT: {SKIP_FROZEN: true}
LOG_PERIOD: 250
