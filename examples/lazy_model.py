"""`finetune_R_18`'s model on timm's ResNet-18, as a LazyConfig."""

from detectron2.config import LazyCall as L

from mp_polarmask.modeling import (
    Criterion,
    Decoder,
    FineMap,
    MaskCriterion,
    MPHead,
    MPPolarMask,
    PolarFPN,
    Refiner,
    TimmBackbone,
)

model = L(MPPolarMask)(
    backbone=L(PolarFPN)(
        bottom_up=L(TimmBackbone)(name="resnet18", freeze_at=2),
        in_features=["res3", "res4", "res5"],
        out_channels=128,
        coarse_levels=1,
    ),
    pretrained="timm/resnet18.tv_in1k",
    in_features=["p3", "p4", "p5", "p6"],
    head=L(MPHead)(
        in_channels="${..backbone.out_channels}",
        strides=[8, 16, 32, 64],
        num_classes=80,
        num_rays=36,
        width=128,
        num_convs=2,
        norm="GN",
        aux_centers=True,
        aux_rays_from_main_map=False,
        first_aux_star=0,
    ),
    fine_map=L(FineMap)(
        in_feature="res2", fine_channels=64, level_channels="${..backbone.out_channels}", width=32
    ),
    refiner=L(Refiner)(
        fine_width="${..fine_map.width}",
        instance_width="${..head.width}",
        width=64,
        steps=[0.2, 0.07],
        first_round_passes=2,
        rescore=True,
    ),
    criterion=L(Criterion)(
        quality="mask_iou",
        first_aux_star="${..head.first_aux_star}",
        masks=L(MaskCriterion)(weight=2.0, grid_size=40),
        star_weight=0.5,
    ),
    decoder=L(Decoder)(),
    assembly="union",
    assigner="dynamic",
    positives_per_image=24,
    pixel_mean=[123.675, 116.28, 103.53],
    pixel_std=[58.395, 57.12, 57.375],
)
