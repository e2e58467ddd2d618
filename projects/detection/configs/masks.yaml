# A light Mask R-CNN on a pretrained ResNet-18, for your own instance masks. Name your datasets in
# a file that has this one as its _BASE_.
_BASE_: base.yaml
MODEL:
  NAME: mask_rcnn
  ARGS:
    backbone: timm/resnet18.a1_in1k
    strides: [4, 8, 16, 32]
    channels: 64
    anchor_scales: [3, 6, 10]
    head_width: 256
    mask_widths: [64, 64]
    options:
      rpn_pre_nms_top_n_train: 600
      rpn_post_nms_top_n_train: 300
      rpn_post_nms_top_n_test: 300
      box_batch_size_per_image: 96
      box_positive_fraction: 0.4
