# A video model of moving garments: the temporal layers added to video/garments_2d. Only those
# layers are trained. First train and convert the image model:
#   toolkit train --config-file video/garments_2d
#   toolkit video-convert output/garments_2d/model_final.pth output/garments_base
# Result: held-out loss 0.0661, against 0.0946 for the image model frame by frame
_BASE_: garments_2d.yaml
OUTPUT_DIR: output/garments
MODEL: {NAME: inflated_unet}
VIDEO:
  BASE: output/garments_base
  FRAMES: 6
  ONLY_TEMPORAL: true
  COMPARE_2D: true
  SAMPLE: {PERIOD: 0, GUIDANCE: 1, SCORED: 64}
SOLVER: {IMS_PER_BATCH: 6, MAX_ITER: 1000}
CHECKPOINT: {SKIP_FROZEN: true}
TEST: {IMS_PER_BATCH: 16, MAX_BATCHES: 32}
