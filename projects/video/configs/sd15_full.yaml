# Like video/sd15, but all 1.1 billion parameters are trained, sharded over the processes.
#   toolkit train --config-file video/sd15_full --num-gpus 8 VIDEO.BASE BASE DATASETS.TRAIN CACHE
_BASE_: sd15.yaml
VIDEO: {ONLY_TEMPORAL: false}
SOLVER: {BASE_LR: 5e-5, IMS_PER_BATCH: 8}
CHECKPOINT: {SKIP_FROZEN: false}
DISTRIBUTED:
  FSDP: true
  FSDP_UNITS: [ResnetBlock2D, Transformer2DModel]
