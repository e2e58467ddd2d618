# A small Mask R-CNN for nuclei in microscope images, in minutes on two CPU cores.
# Result: mask AP 0.589 on the test images
_BASE_: masks.yaml
MODEL:
  ARGS:
    strides: [4, 8]
    freeze_norm: false
    anchor_scales: [2, 3.5]
    aspect_ratios: [1]  # nuclei are round
    mask_widths: [48, 48]
    mask_size: 20
    options:
      rpn_pre_nms_top_n_train: 400
      rpn_post_nms_top_n_train: 200
      rpn_post_nms_top_n_test: 400
      box_batch_size_per_image: 64
      box_positive_fraction: 0.6
DATASETS: {TRAIN: nuclei_train, TEST: nuclei_test}
INPUT:
  SIZE: [384, 384]  # A typical nucleus is only 13 of the images' 256 pixels wide.
  # The images are dark, so ImageNet's mean and std would leave them little contrast.
  MEAN: [0.05]
  STD: [0.08]
  AUGMENTATIONS:
    - {NAME: RandomCrop, ARGS: {size: 256}}
    - RandomHorizontalFlip
    - RandomVerticalFlip
SOLVER:
  BASE_LR: 2e-3
  MAX_EPOCHS: 24
  CHECKPOINT_PERIOD: 50%
  AMP: {ENABLED: auto}
EMA: {ENABLED: true, DECAY: 0.99}
DETECTION: {SCORE_THRESHOLD: 0.01, TEST_SIZES: [320, 384, 480]}
TEST: {EVAL_PERIOD: 0, FLIP: true}
LOG_PERIOD: 1ep
