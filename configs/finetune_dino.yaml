# `finetune_R_18` with DINOv2 features instead of the ResNet's stages at strides 16 and 32.
_BASE_: finetune_R_18.yaml
MODEL:
  BACKBONE:
    NAME: build_vit_fpn_backbone
  VIT:
    NAME: timm/vit_small_patch14_dinov2.lvd142m
SOLVER:
  BASE_LR: 0.004
  BACKBONE_LR_FACTOR: 0.03
