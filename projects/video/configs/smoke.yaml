# A few steps of a tiny video model on moving garments. It needs no download and no earlier run.
PLUGINS: [video]
TASK: {NAME: video}
MODEL: {NAME: small_unet, ARGS: {widths: [16, 16]}}
VIDEO:
  FRAMES: 3
  ONLY_TEMPORAL: false
  SAMPLE: {PERIOD: 50%, CLIPS: 2, STEPS: 2, GUIDANCE: 2, SCORED: 2}
DATASETS:
  TRAIN: [{NAME: moving_images, ARGS: {images: fashion_mnist_sample_train, canvas: 10, size: 7}}]
  TEST: [{NAME: moving_images, ARGS: {images: fashion_mnist_sample_test, canvas: 10, size: 7}}]
DATALOADER: {NUM_WORKERS: 0}
SOLVER:
  OPTIMIZER: {NAME: adamw}
  SCHEDULER: {NAME: flat_cosine, ARGS: {decay: 50%}}
  BASE_LR: 0.002
  IMS_PER_BATCH: 6
  MAX_ITER: 12
  WARMUP: 10%
  CLIP_GRAD_NORM: 1.0
  CHECKPOINT_PERIOD: 50%
TEST: {EVAL_PERIOD: 50%, MAX_BATCHES: 2}
LOG_PERIOD: 2
