# A light Faster R-CNN on a pretrained ResNet-18, for your own data. Other detection recipes build
# on this one. Name your datasets in a file that has this one as its _BASE_.
PLUGINS: [detection]
TASK: {NAME: detection}
MODEL:
  NAME: faster_rcnn
  ARGS:
    backbone: timm/resnet18.a1_in1k
    strides: [8, 16, 32, 64]
    channels: 64
    anchor_scales: [2, 4, 8]
    head_width: 256
    options:
      rpn_pre_nms_top_n_train: 600
      rpn_post_nms_top_n_train: 300
      rpn_post_nms_top_n_test: 300
      box_batch_size_per_image: 96
      box_positive_fraction: 0.4
INPUT:
  AUGMENTATIONS: [RandomHorizontalFlip]
DATALOADER:
  SAMPLER: {NAME: grouped, ARGS: {by: aspect_ratios}}
SOLVER:
  OPTIMIZER: {NAME: adamw}
  SCHEDULER: {NAME: cosine}
  BASE_LR: 5e-4
  WEIGHT_DECAY: 0.05
  DECAY_NORMS_AND_BIASES: false
  CLIP_GRAD_NORM: 10
  WARMUP: 5%
  IMS_PER_BATCH: 4
  MAX_EPOCHS: 12
CUDA: {BENCHMARK: false}  # cuDNN would time its kernels again for each new size of batch
