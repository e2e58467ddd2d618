# The keys of Detectron2 and pytorch_image_classification. Each text completes the sentence
# "For that, this toolkit has ...". A section's entry covers all keys under it that have no entry
# of their own.

VERSION: no equivalent; remove it
GLOBAL: no equivalent; remove it
CUDNN_BENCHMARK: CUDA.BENCHMARK, with DETERMINISTIC false
VIS_PERIOD: TENSORBOARD.IMAGES

MODEL.META_ARCHITECTURE: 'MODEL.NAME. For a detector, start from `_BASE_: detection/coco`'
MODEL.MASK_ON: MODEL.NAME mask_rcnn for masks, and faster_rcnn for boxes alone
MODEL.KEYPOINT_ON: MODEL.NAME keypoint_rcnn
MODEL.NUM_CLASSES: 'no need: the classes are read from the data'
MODEL.PRETRAINED: MODEL.NAME timm/NAME or torchvision/NAME, which come pretrained
MODEL.LOAD_PROPOSALS: no equivalent; remove it
MODEL.PIXEL_MEAN: INPUT.MEAN, in RGB order on the 0-1 scale
MODEL.PIXEL_STD: INPUT.STD, in RGB order on the 0-1 scale
MODEL.BACKBONE: MODEL.NAME, or for a detector MODEL.ARGS.backbone
MODEL.BACKBONE.FREEZE_AT: SOLVER.FREEZE, which names the layers
MODEL.RESNETS: no equivalent; remove it
MODEL.RESNETS.DEPTH: MODEL.ARGS.backbone, such as torchvision/resnet50
MODEL.RESNETS.NUM_GROUPS: MODEL.ARGS.backbone, such as torchvision/resnext101_32x8d
MODEL.RESNETS.NORM: MODEL.ARGS.freeze_norm and DISTRIBUTED.SYNC_BN
MODEL.RESNETS.OUT_FEATURES: MODEL.ARGS.strides, the strides of the pyramid's levels
MODEL.FPN: no equivalent; remove it
MODEL.FPN.IN_FEATURES: MODEL.ARGS.strides, the strides of the pyramid's levels
MODEL.FPN.OUT_CHANNELS: MODEL.ARGS.channels
MODEL.PROPOSAL_GENERATOR: no equivalent; remove it
MODEL.ANCHOR_GENERATOR: no equivalent; remove it
MODEL.ANCHOR_GENERATOR.SIZES: MODEL.ARGS.anchor_scales, as multiples of a level's stride
MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS: MODEL.ARGS.aspect_ratios, one list for all levels
MODEL.RPN: no equivalent; remove it
MODEL.RPN.IN_FEATURES: MODEL.ARGS.strides, the strides of the pyramid's levels
MODEL.RPN.PRE_NMS_TOPK_TRAIN: MODEL.ARGS.options.rpn_pre_nms_top_n_train
MODEL.RPN.PRE_NMS_TOPK_TEST: MODEL.ARGS.options.rpn_pre_nms_top_n_test
MODEL.RPN.POST_NMS_TOPK_TRAIN: MODEL.ARGS.options.rpn_post_nms_top_n_train
MODEL.RPN.POST_NMS_TOPK_TEST: MODEL.ARGS.options.rpn_post_nms_top_n_test
MODEL.RPN.NMS_THRESH: MODEL.ARGS.options.rpn_nms_thresh
MODEL.RPN.IOU_THRESHOLDS: MODEL.ARGS.options.rpn_bg_iou_thresh and rpn_fg_iou_thresh
MODEL.RPN.BATCH_SIZE_PER_IMAGE: MODEL.ARGS.options.rpn_batch_size_per_image
MODEL.RPN.POSITIVE_FRACTION: MODEL.ARGS.options.rpn_positive_fraction
MODEL.ROI_HEADS: no equivalent; remove it
MODEL.ROI_HEADS.NUM_CLASSES: 'no need: the classes are read from the data'
MODEL.ROI_HEADS.IOU_THRESHOLDS: MODEL.ARGS.options.box_bg_iou_thresh and box_fg_iou_thresh
MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE: MODEL.ARGS.options.box_batch_size_per_image
MODEL.ROI_HEADS.POSITIVE_FRACTION: MODEL.ARGS.options.box_positive_fraction
MODEL.ROI_HEADS.SCORE_THRESH_TEST: DETECTION.SCORE_THRESHOLD
MODEL.ROI_HEADS.NMS_THRESH_TEST: DETECTION.NMS_THRESHOLD
MODEL.ROI_BOX_HEAD: no equivalent; remove it
MODEL.ROI_BOX_HEAD.FC_DIM: MODEL.ARGS.head_width
MODEL.ROI_BOX_HEAD.BBOX_REG_WEIGHTS: MODEL.ARGS.options.bbox_reg_weights
MODEL.ROI_BOX_CASCADE_HEAD: no equivalent; remove it
MODEL.ROI_MASK_HEAD: no equivalent; remove it
MODEL.ROI_MASK_HEAD.NUM_CONV: MODEL.ARGS.mask_widths, the channels of each convolution
MODEL.ROI_MASK_HEAD.CONV_DIM: MODEL.ARGS.mask_widths, the channels of each convolution
MODEL.ROI_MASK_HEAD.POOLER_RESOLUTION: MODEL.ARGS.mask_size, which is twice that
MODEL.ROI_KEYPOINT_HEAD: no equivalent; remove it
MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS: MODEL.ARGS.keypoint_widths
MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS: 'no need: the keypoints are read from the data'
MODEL.SEM_SEG_HEAD: no equivalent; remove it
MODEL.PANOPTIC_FPN: no equivalent; remove it
MODEL.RETINANET: no equivalent; remove it
MODEL.RETINANET.NUM_CLASSES: 'no need: the classes are read from the data'
MODEL.RETINANET.IN_FEATURES: MODEL.ARGS.strides, the strides of the pyramid's levels
MODEL.RETINANET.IOU_THRESHOLDS: MODEL.ARGS.options.bg_iou_thresh and fg_iou_thresh
MODEL.RETINANET.TOPK_CANDIDATES_TEST: MODEL.ARGS.options.topk_candidates
MODEL.RETINANET.SCORE_THRESH_TEST: DETECTION.SCORE_THRESHOLD
MODEL.RETINANET.NMS_THRESH_TEST: DETECTION.NMS_THRESHOLD

INPUT.RANDOM_FLIP: RandomHorizontalFlip or RandomVerticalFlip in INPUT.AUGMENTATIONS
INPUT.CROP: RandomCrop in INPUT.AUGMENTATIONS
INPUT.MIN_SIZE_TRAIN: the min_size of RandomShortestSize in INPUT.AUGMENTATIONS
INPUT.MAX_SIZE_TRAIN: the max_size of RandomShortestSize in INPUT.AUGMENTATIONS
INPUT.MIN_SIZE_TRAIN_SAMPLING: no equivalent; remove it
INPUT.MIN_SIZE_TEST: INPUT.SIZE, as [shorter side, limit of the longer side]
INPUT.MAX_SIZE_TEST: INPUT.SIZE, as [shorter side, limit of the longer side]
INPUT.FORMAT: 'no need: colour images are RGB'
INPUT.MASK_FORMAT: 'no need: polygons and run-length masks are both read'

DATASETS.PROPOSAL_FILES_TRAIN: no equivalent; remove it
DATASETS.PROPOSAL_FILES_TEST: no equivalent; remove it

DATALOADER.SAMPLER_TRAIN: DATALOADER.SAMPLER
DATALOADER.ASPECT_RATIO_GROUPING: 'DATALOADER.SAMPLER grouped, with by: aspect_ratios'
DATALOADER.REPEAT_THRESHOLD: DATALOADER.SAMPLER repeat_factor, with threshold
DATALOADER.FILTER_EMPTY_ANNOTATIONS: 'no equivalent: images without objects are trained on'

SOLVER.LR_SCHEDULER_NAME: SOLVER.SCHEDULER.NAME, such as multistep or cosine
SOLVER.STEPS: SOLVER.SCHEDULER.ARGS.milestones, with the scheduler multistep
SOLVER.GAMMA: SOLVER.SCHEDULER.ARGS.gamma, with the scheduler multistep
SOLVER.BASE_LR_END: SOLVER.SCHEDULER.ARGS.min_factor, as a share of BASE_LR
SOLVER.NESTEROV: SOLVER.OPTIMIZER.ARGS.nesterov
SOLVER.WARMUP_ITERS: SOLVER.WARMUP
SOLVER.WARMUP_METHOD: SOLVER.WARMUP_POWER, where 1 is linear
SOLVER.WEIGHT_DECAY_NORM: SOLVER.DECAY_NORMS_AND_BIASES
SOLVER.WEIGHT_DECAY_BIAS: SOLVER.DECAY_NORMS_AND_BIASES
SOLVER.BIAS_LR_FACTOR: 'SOLVER.LR_MULTIPLIERS, as {''*.bias'': 2}'
SOLVER.CLIP_GRADIENTS: no clipping by value or by each parameter's norm. SOLVER.CLIP_GRAD_NORM
  limits the norm of all gradients together
SOLVER.REFERENCE_WORLD_SIZE: 'no need: IMS_PER_BATCH is the same for any process count'

TEST.DETECTIONS_PER_IMAGE: DETECTION.MAX_DETECTIONS
TEST.EXPECTED_RESULTS: no equivalent; remove it
TEST.KEYPOINT_OKS_SIGMAS: DETECTION.KEYPOINT_SIGMAS
TEST.AUG: TEST.FLIP and DETECTION.TEST_SIZES
TEST.PRECISE_BN: precise_bn in HOOKS, with steps
TEST.BATCH_SIZE: TEST.IMS_PER_BATCH

TRAIN.SUBDIVISION: SOLVER.ACCUMULATION_STEPS
