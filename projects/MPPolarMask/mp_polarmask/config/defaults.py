"""The config keys that MP-PolarMask adds, and their defaults.

Each key has one assignment, and the comment directly above it is its reference documentation.
Symbols and equation numbers are those of the MP-PolarMask paper and, in the CARVING section, of the
semi-convolutional operators of Novotny et al. (ECCV 2018).
"""

import torch
from detectron2.config import CfgNode

from .auto_values import AUTO_TYPES, FLIP, MASK_HEAD_ENABLED
from .node import AUTO, PolarCfgNode

FORMAT_VERSION = 3  # of a run's config, its checkpoints and exported files
# The names of DATASETS.TRAIN_JSON and DATASETS.VAL_JSON in Detectron2's catalogs.
TRAIN_DATASET_NAME = "mp_polarmask_train"
VAL_DATASET_NAME = "mp_polarmask_val"
DEFAULT_SAM_MODEL = "facebook/sam2.1-hiera-tiny"
DEFAULT_VAL_FRACTION = 0.15


def add_mp_polarmask_config(cfg: CfgNode) -> None:
    """Add MP-PolarMask's keys to a Detectron2 config. The defaults give the paper's model.

    Args:
        cfg: modified in place. It becomes a `PolarCfgNode`, which accepts "auto" for some keys and
            records which keys are user-set. Its MODEL.DEVICE is set to "cuda" if a GPU is
            available, else to "cpu".
    """
    PolarCfgNode.convert_in_place(cfg)
    # The version of the file format, an integer that training writes. Older files are migrated
    # when they are loaded, and newer ones are rejected.
    cfg.FORMAT_VERSION = FORMAT_VERSION

    cfg.MODEL.DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
    cfg.MODEL.MP_POLARMASK = build_model_defaults()
    _add_backbone_keys(cfg)
    _add_dataset_keys(cfg)
    _add_input_keys(cfg)
    _add_solver_keys(cfg)

    for key, value_type in AUTO_TYPES.items():
        cfg.allow_auto(key, value_type)
    # Detectron2's trainer needs values for these two. `train` resolves them again unless user-set.
    cfg.mark_auto_selected([(FLIP, "horizontal"), (MASK_HEAD_ENABLED, False)])
    cfg.mark_auto_selected([("DATASETS.VAL_FRACTION", DEFAULT_VAL_FRACTION)])


def _add_backbone_keys(cfg: CfgNode) -> None:
    # The Hugging Face hub name of the backbone's ImageNet weights, such as
    # "timm/resnet50.tv_in1k". Used if training starts without MODEL.WEIGHTS. "": random weights.
    cfg.MODEL.BACKBONE.PRETRAINED = ""
    # The path or URL that MODEL.WEIGHTS had when the run started. Training writes it, and uses it
    # if MODEL.WEIGHTS is empty.
    cfg.MODEL.INITIAL_WEIGHTS = ""
    # Whether to refine the FPN's outputs with Libra R-CNN's balanced feature pyramid (BFP).
    cfg.MODEL.FPN.BALANCED = False
    # The number of pyramid levels above P5: 1 adds P6, and 2 also P7. "auto": as many as
    # MODEL.MP_POLARMASK.IN_FEATURES needs.
    cfg.MODEL.FPN.COARSE_LEVELS = AUTO

    cfg.MODEL.TIMM = CfgNode()
    # The timm architecture of build_timm_fpn_backbone. It must have outputs at strides 4, 8, 16 and
    # 32. "": the architecture of MODEL.BACKBONE.PRETRAINED.
    cfg.MODEL.TIMM.NAME = ""
    # Whether the timm backbone's batch norm layers keep their pretrained statistics in training.
    cfg.MODEL.TIMM.FREEZE_NORM = True
    # Additional keyword arguments of timm.create_model, as a mapping with any keys.
    cfg.MODEL.TIMM.ARGS = CfgNode(new_allowed=True)

    cfg.MODEL.VIT = CfgNode()
    # The Hugging Face hub name of the plain timm ViT of build_vit_fpn_backbone.
    # MODEL.BACKBONE.PRETRAINED then names the ResNet that supplies strides 4 and 8. "auto":
    # DINOv2-S if that backbone is selected.
    cfg.MODEL.VIT.NAME = ""
    # The distance between the ViT's tokens, in input pixels. "auto": 16, or down to 11 if
    # INPUT.MAX_SIZE_TRAIN is below 384.
    cfg.MODEL.VIT.TOKEN_STRIDE = AUTO
    # The number of final ViT blocks that are trained. The others are frozen.
    cfg.MODEL.VIT.TRAINED_BLOCKS = 3


def _add_dataset_keys(cfg: CfgNode) -> None:
    # The path of the training annotations: a file, directory or zip archive in any supported
    # format. If set, it replaces DATASETS.TRAIN.
    cfg.DATASETS.TRAIN_JSON = ""
    # The directory of the training images. "": search relative to the annotations.
    cfg.DATASETS.TRAIN_IMAGES = ""
    # The path of the validation annotations, in any supported format. If set, it replaces
    # DATASETS.TEST. "": use the validation split of TRAIN_JSON, or else hold out VAL_FRACTION.
    cfg.DATASETS.VAL_JSON = ""
    # The directory of the validation images. "": search relative to the annotations.
    cfg.DATASETS.VAL_IMAGES = ""
    # Additional training data, as a list of [annotation path, image directory] pairs. Their classes
    # are merged with those of TRAIN_JSON by name.
    cfg.DATASETS.MORE_TRAIN = []
    # Additional validation data, as a list of [annotation path, image directory] pairs. Their
    # classes are merged with those of VAL_JSON by name.
    cfg.DATASETS.MORE_VAL = []
    # How to read RLE masks with `iscrowd: 1`. "objects": as ordinary instances. "crowds": as crowd
    # regions, which are ignored. "auto": infer it from the file.
    cfg.DATASETS.CROWD_MASKS = "auto"
    # How to read ambiguous annotations. "as-drawn": each value of a mask image, or each rectangle,
    # is one instance. "connected": a mask image's values are classes, and each connected component
    # is one instance. "auto": a rectangle is a box (see BOXES), and mask values that may be classes
    # are an error.
    cfg.DATASETS.SHAPES = "auto"
    # What an object with only a box becomes. "segment": SAM makes its mask. "ignore": an ignore
    # region. "auto": "segment" if `transformers` is installed. A run stores the choice.
    cfg.DATASETS.BOXES = "auto"
    # The SAM or SAM 2 that segments boxes: a Hugging Face name, or a directory.
    cfg.DATASETS.SAM_MODEL = DEFAULT_SAM_MODEL
    # The box of a model-labelled mask whose predicted IoU is lower becomes an ignore region.
    cfg.DATASETS.SAM_MIN_IOU = 0.6
    # Whether an object that has only a box is trained from that box: it supervises the class and
    # the extent, and the objects with masks supervise the shape. Not with CARVING.ENABLED.
    cfg.DATASETS.BOX_SUPERVISION = False
    # Images without a label file are "background", or are left out ("skip"). With either, label
    # files without an image are left out. With "auto", the format decides, or it is an error.
    cfg.DATASETS.UNPAIRED = "auto"
    # What the values of mask images mean, as in "plain,background=1,ignore=255". Empty: inferred.
    cfg.DATASETS.MASK_VALUES = ""
    # The VIA region attribute that holds the class, or "none". Empty: inferred.
    cfg.DATASETS.CLASS_ATTRIBUTE = ""
    # Read labels by the rules of format version 2. It is True in the runs of that version.
    cfg.DATASETS.LEGACY_READING = False
    # The fraction of the training images that is held out if there is no validation set. 0 disables
    # validation. If it is not set, a small dataset holds out up to 0.3, to reach 10 images.
    cfg.DATASETS.VAL_FRACTION = DEFAULT_VAL_FRACTION


def _add_input_keys(cfg: CfgNode) -> None:
    # The (min, max) of a random scale factor that is applied after the training resize. The image
    # size stays the same: below 1 the image is padded, and above 1 it is cropped. "auto": the value
    # of the selected fine-tuning config.
    cfg.INPUT.SCALE_JITTER = (1.0, 1.0)
    # The (width, height), in pixels, to which every training image is cropped or padded after
    # SCALE_JITTER. (): each image keeps its resized size.
    cfg.INPUT.FIXED_SIZE = ()
    # The maximum relative change of brightness, contrast and saturation, at least 0. Each factor is
    # drawn from 1 ± this value. 0 disables it.
    cfg.INPUT.COLOR_JITTER = 0.0
    # The probability, from 0 to 1, that a training sample is a mosaic of four images. "auto": the
    # value of the selected fine-tuning config.
    cfg.INPUT.MOSAIC = 0.0
    # The probability, from 0 to 1, that scaled copies of a training image's objects are pasted next
    # to its other objects.
    cfg.INPUT.COPY_PASTE = 0.0
    # The probability, from 0 to 1, that a training image is rotated by a random multiple of 90
    # degrees. "auto": 0.
    cfg.INPUT.QUARTER_TURNS = 0.0
    # The (black, white) pixel values that are mapped to 0 and 255 in images of more than 8 bits.
    # (): estimate them for each image, as NORMALIZATION specifies.
    cfg.INPUT.PIXEL_RANGE = ()
    # How the pixel range of an image of more than 8 bits is estimated. "percentile": from
    # percentiles of its values. "legacy": as in runs of format versions 1 and 2. "auto": the method
    # that the weights were trained with, and "percentile" in a new run.
    cfg.INPUT.NORMALIZATION = AUTO
    # The (black, white) pixel values of the training images of an older run. Only the "legacy"
    # NORMALIZATION reads it. (): unknown.
    cfg.INPUT.TRAINED_RANGE = ()
    # If positive, train on square crops: the images are scaled by this factor, and the crops are
    # MAX_SIZE_TRAIN pixels wide. 0: train on full images. "auto": crops if the objects are small.
    cfg.INPUT.CROP_ZOOM = 0.0
    # The median and the 95th percentile of the training images' longest edges, in original pixels.
    # Training writes it, and prediction uses it to decide whether to tile an image. (): unknown.
    cfg.INPUT.TRAINED_SIDES = ()
    # The median scale factor from a training image to the network's input. Training writes it, and
    # tiled prediction uses it. 0: unknown.
    cfg.INPUT.TRAINED_ZOOM = 0.0
    # The median and the 99th percentile of the training boxes' longest edges, in input pixels.
    # Training writes it, and tiled prediction uses it. (): unknown.
    cfg.INPUT.TRAINED_OBJECT_SIDES = ()
    # The 90th percentile of the number of objects in a training image. Training writes it, and
    # prediction uses it to decide whether to tile an image. 0: unknown.
    cfg.INPUT.TRAINED_OBJECT_COUNT = 0


def _add_solver_keys(cfg: CfgNode) -> None:
    # "sgd", "adamw" or "muon". "muon" uses Muon for the hidden layers that are trained from
    # scratch, and AdamW for all other parameters.
    cfg.SOLVER.OPTIMIZER = "sgd"
    # The learning rate of the pretrained backbone, as a non-negative multiple of BASE_LR. "auto":
    # the value of the backbone's fine-tuning config.
    cfg.SOLVER.BACKBONE_LR_FACTOR = 1.0
    # The maximum L2 norm of all gradients together, to which they are clipped. 0: no limit.
    cfg.SOLVER.MAX_GRADIENT_NORM = 0.0
    # The batch size, in images, that BASE_LR is tuned for. The learning rate is multiplied by
    # sqrt(IMS_PER_BATCH / REFERENCE_BATCH). 0: no scaling.
    cfg.SOLVER.REFERENCE_BATCH = 0
    # If MAX_ITER is below this number of steps, the learning rate is multiplied by MAX_ITER /
    # FULL_RATE_ITER, because a short run cannot recover from large updates. 0: no scaling.
    cfg.SOLVER.FULL_RATE_ITER = 0
    # The number of passes over the training set, from which a MAX_ITER of "auto" is computed.
    cfg.SOLVER.EPOCHS = 40
    # The (min, max) number of steps to which a MAX_ITER of "auto" is clamped. "auto": the value of
    # the selected fine-tuning config.
    cfg.SOLVER.ITER_RANGE = (500, 30000)
    # Whether to train the dense network through torch.compile. Also set INPUT.FIXED_SIZE, so that
    # it is compiled only once.
    cfg.SOLVER.COMPILE = False


def build_model_defaults() -> CfgNode:
    """Return the MODEL.MP_POLARMASK section with its defaults."""
    model_cfg = CfgNode()
    _add_head_keys(model_cfg)
    _add_loss_keys(model_cfg)
    _add_mask_keys(model_cfg)
    _add_inference_keys(model_cfg)
    return model_cfg


def _add_head_keys(model_cfg: CfgNode) -> None:
    # The number of classes, without background (k). Training sets it from the dataset.
    model_cfg.NUM_CLASSES = 80
    # The name of each class, in the order of the class indices. Training sets it from the dataset.
    model_cfg.CLASS_NAMES = []
    # The integer category ID that the annotations give each class, in the order of the class
    # indices. Training sets it from the dataset.
    model_cfg.CATEGORY_IDS = []
    # The names of the pyramid levels that the head runs on (F_i), in order of increasing stride.
    # "auto": the value of the selected fine-tuning config.
    model_cfg.IN_FEATURES = ["p3", "p4", "p5", "p6", "p7"]
    # The number of rays of a polar contour (n), a positive multiple of 4.
    model_cfg.NUM_RAYS = 36

    model_cfg.HEAD = CfgNode()
    # The name of the dense head's class in POLAR_HEAD_REGISTRY.
    model_cfg.HEAD.NAME = "MPHead"
    # The number of channels of the head's classification tower and ray tower.
    model_cfg.HEAD.WIDTH = 256
    # The number of convolutions in each of the head's two towers.
    model_cfg.HEAD.NUM_CONVS = 4
    # The normalization layer of the head's towers: "GN", "" for none, or another name that
    # Detectron2's get_norm accepts.
    model_cfg.HEAD.NORM = "GN"

    # How polar contours become a mask. "star": the main contour alone, as in PolarMask. "sequence":
    # one polygon from the main and auxiliary contours (Algorithm 1). "union": the union of those
    # contours. "envelope": the rays bound the object's convex hull, in which the mask head predicts
    # the mask; it needs CARVING.ENABLED and no REFINER.STEPS. "auto": "union" or "envelope",
    # depending on the objects' shapes or MODEL.WEIGHTS.
    model_cfg.ASSEMBLY = "sequence"
    # Whether to predict an auxiliary center in each quadrant (A_m). ASSEMBLY "sequence" requires
    # them, "union" may use them, and the other values ignore this key.
    model_cfg.AUX_CENTERS = True

    model_cfg.AUX_RAYS = CfgNode()
    # Where the target of an auxiliary ray ends. "first_exit": where it first leaves the object.
    # "farthest": at its farthest intersection with the object's boundary.
    model_cfg.AUX_RAYS.STOP = "first_exit"
    # Whether to read the auxiliary rays from the main rays' map (M) at the nearest location, as the
    # paper describes. False: interpolate them from separate channels.
    model_cfg.AUX_RAYS.FROM_MAIN_MAP = False


def _add_loss_keys(model_cfg: CfgNode) -> None:
    # How positive locations are assigned to an object. "static": near its center, on the level that
    # matches its size. "dynamic": the locations that currently predict it best. "covering": all
    # locations of the finest level that lie on it. "auto": the value of the selected fine-tuning
    # config.
    model_cfg.ASSIGNER = "static"
    # The target of the quality score (P). "polar": polar centerness (Eq. 10). "structure":
    # structure centerness (Eq. 11). "mask_iou": the predicted mask's IoU; not with ASSEMBLY
    # "sequence".
    model_cfg.QUALITY = "structure"
    # The maximum number of positive locations per image, averaged over the batch, that are sampled
    # for all losses but the classification loss. "auto": the value of the selected fine-tuning
    # config.
    model_cfg.POSITIVES_PER_IMAGE = 256

    model_cfg.LOSS = CfgNode()
    # The weight of the focal classification loss (L_cls).
    model_cfg.LOSS.CLASS_WEIGHT = 1.0
    # The focal loss's weight of positives (alpha), from 0 to 1.
    model_cfg.LOSS.FOCAL_ALPHA = 0.25
    # The focal loss's focusing exponent (gamma), at least 0.
    model_cfg.LOSS.FOCAL_GAMMA = 2.0
    # The error, in strides, at which the auxiliary centers' smooth L1 loss (Eq. 15) changes from
    # quadratic to linear.
    model_cfg.LOSS.CENTER_BETA = 0.1
    # The weight of the polar IoU loss (Eq. 9) on the auxiliary and the refined contours. The loss
    # on the unrefined main rays (L_reg) always has weight 1.
    model_cfg.LOSS.STAR_WEIGHT = 1.0
    # The weight of the dice loss on the soft union of the contours. 0 disables it, as ASSEMBLY
    # "sequence" requires.
    model_cfg.LOSS.MASK_WEIGHT = 0.0
    # The number of sample points per axis of the grid on which the dice loss of LOSS.MASK_WEIGHT is
    # computed.
    model_cfg.LOSS.MASK_GRID = 40


def _add_mask_keys(model_cfg: CfgNode) -> None:
    model_cfg.FINE_MAP = CfgNode()
    # The name of the backbone's stride-4 output, from which the feature map of the ray refiner and
    # the mask head is computed.
    model_cfg.FINE_MAP.IN_FEATURE = "res2"
    # The number of channels of the stride-4 feature map of the ray refiner and the mask head.
    model_cfg.FINE_MAP.WIDTH = 32

    model_cfg.REFINER = CfgNode()
    # The step size of each round of ray refinement, as a fraction of the mean length of the main
    # rays. []: no refinement. "auto": the value of the selected fine-tuning config.
    model_cfg.REFINER.STEPS = []
    # The number of channels of the ray refiner's hidden layers.
    model_cfg.REFINER.WIDTH = 64
    # The number of times that inference runs the first round of ray refinement. Training runs it
    # once.
    model_cfg.REFINER.FIRST_ROUND_PASSES = 1
    # Whether the refiner's estimate of a mask's IoU replaces the quality score (P). Not with
    # ASSEMBLY "sequence".
    model_cfg.REFINER.RESCORE = False

    model_cfg.CARVING = CfgNode()
    # Whether to use the embedding mask head, which predicts a pixel mask inside each detection's
    # polygons from semi-convolutional embeddings. Not with ASSEMBLY "sequence". "auto": True if
    # polar contours fit the objects poorly, or if MODEL.WEIGHTS was trained with ASSEMBLY
    # "envelope".
    model_cfg.CARVING.ENABLED = False
    # Whether the mask head also reads the input pixels, and predicts at stride 2 instead of 4.
    model_cfg.CARVING.DETAIL = True
    # The number of dimensions of the pixel embedding (Ψ): two for position, the rest for
    # appearance. "auto": the value of the selected fine-tuning config.
    model_cfg.CARVING.DIMENSIONS = 8
    # The affinity between two embeddings (K). "laplacian": exponential in their distance.
    # "steered_bilateral": Gaussian in their distance. "bilateral": Gaussian in the distance of the
    # pixel coordinates and of the appearance dimensions.
    model_cfg.CARVING.KERNEL = "laplacian"
    # The auxiliary loss on the embeddings. "pull": their mean distance to the instance's mean.
    # "margin": a hinge loss on pairs of pixels.
    model_cfg.CARVING.LOSS = "pull"
    # The weight of the auxiliary loss on the embeddings. 0 disables it. "auto": the value of the
    # selected fine-tuning config.
    model_cfg.CARVING.LOSS_WEIGHT = 0.2
    # The margin (M) of the "margin" loss, from 0 to 1. Squared distances should be below 1 - M
    # within an instance, and above 1 + M to other pixels.
    model_cfg.CARVING.MARGIN = 0.5


def _add_inference_keys(model_cfg: CfgNode) -> None:
    # The minimum class probability of a candidate for NMS, from 0 to 1.
    model_cfg.CANDIDATE_THRESH = 0.02
    # The maximum number of candidates per image before NMS. "auto": no limit, except in
    # Detectron2's tools, which get a finite one. TEST.DETECTIONS_PER_IMAGE accepts "auto" likewise.
    model_cfg.TOPK_CANDIDATES = 1000
    # The NMS threshold, from 0 to 1: an IoU of boxes or, with ASSEMBLY "envelope", the fraction of
    # a mask that higher-scoring masks may cover. "auto": the value of the selected fine-tuning
    # config.
    model_cfg.NMS_THRESH = 0.5
    # The boxes that NMS compares. "upright": axis-aligned boxes. "turned": rotated boxes for
    # elongated diagonal objects, and axis-aligned boxes for the others.
    model_cfg.NMS_BOXES = "upright"
    # The maximum IoU of two final masks of one class, from 0 to 1; the lower-scoring one is
    # removed. 1 disables the check, as in runs of format versions 1 and 2. Ignored with
    # CARVING.ENABLED.
    model_cfg.MASK_NMS_THRESH = 1.0
    # The minimum score of a detection in evaluation and in Detectron2's tools, from 0 to 1. The
    # score is sqrt(class probability * quality).
    model_cfg.SCORE_THRESH_TEST = 0.05
    # The minimum score of a detection in `predict`, `export` and `Predictor`, from 0 to 1. "auto":
    # the threshold with the best F1 in the weights' validation, or 0.4 if they have none.
    model_cfg.SCORE_THRESH_PREDICT = AUTO
