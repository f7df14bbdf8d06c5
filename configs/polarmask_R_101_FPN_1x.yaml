_BASE_: polarmask_R_50_FPN_1x.yaml
MODEL:
  BACKBONE:
    PRETRAINED: timm/resnet101.tv_in1k
  RESNETS:
    DEPTH: 101
