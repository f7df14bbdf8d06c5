import zipfile
from itertools import groupby
from pathlib import Path

import numpy as np
import pycocotools.mask as mask_utils
import pytest
import shapely
from roifile import ROI_OPTIONS, ROI_TYPE, ImagejRoi
from shapely.geometry import mapping

from mp_polarmask.data.datasets import imagej_roi
from mp_polarmask.data.datasets.cvat import is_cvat, parse_cvat
from mp_polarmask.data.datasets.geojson import is_geojson, parse_geojson
from mp_polarmask.data.datasets.geometry import encode_crop
from mp_polarmask.data.datasets.imagej_roi import is_imagej_roi, parse_imagej_roi
from mp_polarmask.data.datasets.label_studio import (
    decode_brush,
    is_label_studio,
    parse_label_studio,
)
from mp_polarmask.data.datasets.parsed import SkipReason
from mp_polarmask.data.datasets.via import is_via, parse_via
from mp_polarmask.errors import UserError

WIDTH, HEIGHT = 100, 50
PATH = Path("labels.json")
Y, X = np.mgrid[:HEIGHT, :WIDTH] + 0.5
CORNERS = [[10, 5], [30, 5], [30, 15], [10, 15]]


def draw_box(left=10, top=5, right=30, bottom=15):
    return (left < X) & (right > X) & (top < Y) & (bottom > Y)


def draw_ellipse(degrees=0, radii=(20, 8)):
    """Return an ellipse at (50, 25), rotated clockwise on screen."""
    offsets = (X - 50 + 1j * (Y - 25)) * np.exp(-1j * np.radians(degrees))
    return np.hypot(offsets.real / radii[0], offsets.imag / radii[1]) < 1


def rasterize_object(item):
    rle = item.segmentation
    if isinstance(rle, list):
        rle = mask_utils.merge(mask_utils.frPyObjects(rle, HEIGHT, WIDTH))
    return mask_utils.decode(rle) > 0


def assert_masks(image, expected_masks, tolerance=0.0):
    """A shift of half a pixel changes over 3% of the ellipse's pixels."""
    assert len(image.objects) == len(expected_masks)
    for item, expected in zip(image.objects, expected_masks):
        assert (rasterize_object(item) != expected).sum() <= tolerance * expected.sum()


def list_reasons(labels):
    return [record.reason for record in labels.skipped]


@pytest.mark.parametrize("seed", range(10))
def test_crop_encoding_matches_pycocotools(seed):
    generator = np.random.default_rng(seed)
    crop = generator.random((12, 9)) < 0.7
    left, top = generator.integers(-10, 10, 2).tolist()
    canvas = np.zeros((40, 40), np.uint8)
    canvas[top + 10 : top + 22, left + 10 : left + 19] = crop
    expected = mask_utils.encode(np.asfortranarray(canvas[10:18, 10:21]))
    assert encode_crop(crop, left, top, 8, 11)["counts"] == expected["counts"].decode()


def test_predicates_recognize_only_their_format():
    documents = [build_via([]), [build_task([])], [build_feature(shapely.box(0, 0, 1, 1))]]
    others = [{"images": [], "annotations": []}, {"shapes": []}, [], {}, [1], None, "text"]
    for index, predicate in enumerate([is_via, is_label_studio, is_geojson]):
        assert [i for i, document in enumerate(documents + others) if predicate(document)] == [
            index
        ]


VIA_POLYGON = {"name": "polygon", "all_points_x": [10, 30, 30, 10], "all_points_y": [5, 5, 15, 15]}


def build_via(shapes, attributes=None):
    regions = [{"shape_attributes": shape, "region_attributes": attributes} for shape in shapes]
    return {"a.png1": {"filename": "a.png", "regions": regions}}


def test_via_shapes():
    closed = {key: value + value[:1] for key, value in VIA_POLYGON.items()} | {"name": "polyline"}
    shapes = [
        VIA_POLYGON,
        closed,
        {"name": "rect", "x": 10, "y": 5, "width": 20, "height": 10},
        {"name": "circle", "cx": 50, "cy": 25, "r": 15},
        {"name": "ellipse", "cx": 50, "cy": 25, "rx": 20, "ry": 8, "theta": np.radians(30)},
        VIA_POLYGON | {"name": "polyline"},
        {"name": "point", "cx": 1, "cy": 1},
    ]
    labels = parse_via(build_via(shapes), PATH)
    assert_masks(
        labels.images[0], [draw_box()] * 3 + [draw_ellipse(0, (15, 15)), draw_ellipse(30)], 0.025
    )
    assert [item.is_box for item in labels.images[0].objects] == [False, False, True, False, False]
    assert list_reasons(labels) == [SkipReason.NO_AREA] * 2


def test_via_versions_agree():
    export = build_via([VIA_POLYGON], {"kind": "cat"})
    version_1 = {"a": export["a.png1"] | {"regions": {"0": export["a.png1"]["regions"][0]}}}
    project = {
        "_via_img_metadata": build_via([VIA_POLYGON], {"kind": {"1": True, "2": False}}),
        "_via_attributes": {"region": {"kind": {"options": {"1": "cat", "2": "dog"}}}},
    }
    version_3 = {
        "project": {},
        "attribute": {"1": {"aname": "kind", "options": {"0": "cat"}}},
        "file": {"4": {"fname": "a.png"}},
        "view": {"2": {"fid_list": [4]}},
        "metadata": {"m": {"vid": "2", "z": [], "xy": [7, *np.ravel(CORNERS)], "av": {"1": "0"}}},
    }
    for document in (export, list(export.values()), version_1, project, version_3):
        assert is_via(document)
        (image,) = parse_via(document, PATH).images
        assert (image.names, image.objects[0].class_name) == (("a.png",), "cat")
        assert_masks(image, [draw_box()])


def test_via_class_attribute_is_selected_or_requested():
    document = build_via([VIA_POLYGON], {"name": "Tom", "type": "cat", "note": ""})
    for attribute in ("", "absent"):
        with pytest.raises(UserError, match=r"'name', 'type'\. Use --class-attribute"):
            parse_via(document, PATH, attribute)
    for attribute, expected in (("type", "cat"), ("none", None)):
        assert parse_via(document, PATH, attribute).images[0].objects[0].class_name == expected
    document = build_via([VIA_POLYGON], {"name": "Tom", "Label": "cat"})
    assert parse_via(document, PATH).images[0].objects[0].class_name == "cat"


@pytest.mark.parametrize("x_values", [[1, 2], [1, 2, 3, None], [1, 2, 3, "x"], None])
def test_malformed_via_region_is_named(x_values):
    with pytest.raises(UserError, match=r"a\.png, region 2"):
        parse_via(build_via([VIA_POLYGON, VIA_POLYGON | {"all_points_x": x_values}]), PATH)


def write_cvat(directory, shapes, encoding="utf-8"):
    (path := directory / "annotations.xml").write_text(
        f'<?xml version="1.0" encoding="{encoding}"?><annotations><version>1.1</version>'
        f'<image name="d/a.png" subset="Train" width="100" height="50">{shapes}</image>'
        "</annotations>",
        encoding,
    )
    return path


CVAT_POLYGON = 'points="10,5;30,5;30,15;10,15"'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "windows-1252"])
def test_cvat_shapes(tmp_path, encoding):
    shapes = f"""<polygon label="é" {CVAT_POLYGON}/><tag label="t"/><points label="p"/>
        <box label="b" xtl="15" ytl="0" xbr="25" ybr="20" rotation="90"/>
        <ellipse label="e" cx="50" cy="25" rx="20" ry="8" rotation="30"/>
        <polygon label="c" {CVAT_POLYGON}><attribute name="is_crowd">true</attribute></polygon>"""
    path = write_cvat(tmp_path, shapes, encoding)
    assert is_cvat(path)
    labels = parse_cvat(path)
    (image,) = labels.images
    assert (image.names, image.size, image.subset) == (("d/a.png",), (WIDTH, HEIGHT), "Train")
    assert_masks(image, [draw_box(), draw_box(), draw_ellipse(30), draw_box()], 0.025)
    assert [(item.class_name, item.is_box, item.is_ignored) for item in image.objects] == [
        ("é", False, False),
        ("b", True, False),
        ("e", False, False),
        ("c", False, True),
    ]
    assert list_reasons(labels) == [SkipReason.NO_AREA]


def test_cvat_group_unites_masks_and_polygons_without_its_box(tmp_path):
    shapes = f"""<polygon label="a" group_id="1" {CVAT_POLYGON}/>
        <box label="a" group_id="1" xtl="0" ytl="0" xbr="90" ybr="40"/>
        <mask label="a" group_id="1" rle="0, 4, 2" left="60" top="30" width="3" height="2"/>
        <polygon label="b" group_id="1" {CVAT_POLYGON}/>"""
    expected = draw_box() | draw_box(60, 30, 63, 31) | draw_box(60, 31, 61, 32)
    assert_masks(parse_cvat(write_cvat(tmp_path, shapes)).images[0], [expected, draw_box()])


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ('<mask rle="1, 2" left="0" top="0" width="3" height="2"/>', "shape 1: its rle has 3"),
        ("<polygon/>", "shape 1: the field 'points' is missing"),
        ("<polygon", "not valid XML"),
        ("</image><track/><image>", "CVAT for images"),
    ],
)
def test_unreadable_cvat_files_are_refused(tmp_path, shapes, message):
    with pytest.raises(UserError, match=message):
        parse_cvat(write_cvat(tmp_path, shapes))


def test_pascal_voc_xml_is_not_cvat(tmp_path):
    (tmp_path / "a.xml").write_text("<annotation><folder/></annotation>")
    assert not is_cvat(tmp_path / "a.xml")


PERCENT_POLYGON = {"points": [[x, 2 * y] for x, y in CORNERS]}


def build_annotation(values, **fields):
    size = {"original_width": WIDTH, "original_height": HEIGHT}
    return {
        "result": [{"id": value.get("id"), "value": value, **size} for value in values],
        **fields,
    }


def build_task(annotations, url="a.png"):
    return {"data": {"image": url}, "annotations": annotations}


def encode_brush(alpha, color):
    """Write repeated samples as runs, and all others as literal runs."""
    samples = np.dstack([*(np.where(alpha, channel, 0) for channel in color), alpha]).ravel()
    bits = f"{samples.size:032b}{7:05b}" + "".join(f"{size - 1:04b}" for size in (3, 4, 8, 16))
    runs = [(sample, len(list(run))) for sample, run in groupby(samples.tolist())]
    for is_repeated, group in groupby(runs, lambda run: run[1] > 1):
        group = list(group)
        if is_repeated:
            bits += "".join(f"111{length - 1:016b}{sample:08b}" for sample, length in group)
        else:
            bits += f"011{len(group) - 1:016b}" + "".join(f"{sample:08b}" for sample, _ in group)
    return np.packbits(list(map(int, bits))).tolist()


@pytest.mark.parametrize("color", [(255, 255, 255), (200, 0, 30), (9, 9, 30)])
def test_brush_is_decoded_at_half_alpha(color):
    alpha = np.random.default_rng(0).choice([0, 0, 40, 200, 255], (7, 13))
    assert (decode_brush(encode_brush(alpha, color), 13, 7) == (alpha > 127)).all()
    with pytest.raises(ValueError, match="truncated"):
        decode_brush(encode_brush(alpha, color)[:-5], 13, 7)


def test_label_studio_shapes():
    painted = draw_box() | draw_box(60, 30, 70, 40)
    values = [
        PERCENT_POLYGON | {"id": "p"},
        PERCENT_POLYGON | {"id": "p", "labels": ["a"]},
        {"x": 30, "y": 10, "width": 10, "height": 40, "rotation": 90, "rectanglelabels": ["b"]},
        {"x": 50, "y": 50, "radiusX": 20, "radiusY": 16, "rotation": 30, "ellipselabels": ["c"]},
        {"rle": encode_brush(painted * 255, (200, 0, 30)), "brushlabels": ["d"]},
        {"x": 1, "y": 1, "width": 0.5, "keypointlabels": ["e"]},
        {"choices": ["blurred"]},
    ]
    document = [build_task([build_annotation(values)])]
    labels = parse_label_studio(document, PATH)
    (image,) = labels.images
    assert_masks(image, [draw_box(), draw_box(), draw_ellipse(30), painted], 0.025)
    assert [item.class_name for item in image.objects] == list("abcd")
    assert [item.is_box for item in image.objects] == [False, True, False, False]
    assert list_reasons(labels) == [SkipReason.NO_AREA]
    assert "--shapes connected" in labels.notes[0]
    assert len(parse_label_studio(document, PATH, "connected").images[0].objects) == 5


def test_label_studio_uses_one_annotation_of_each_task():
    def build_class_annotation(name, **fields):
        return build_annotation([PERCENT_POLYGON | {"polygonlabels": [name]}], **fields)

    later = build_class_annotation("later", updated_at="2026-02")
    cancelled = build_class_annotation("cancelled", updated_at="2026-03", was_cancelled=True)
    tasks = [
        build_task([later, build_class_annotation("earlier", updated_at="2026-01"), cancelled]),
        build_task([build_class_annotation("truth", ground_truth=True), later]),
        build_task([build_annotation([])]),
        build_task([cancelled], "b.png"),
    ]
    labels = parse_label_studio(tasks, PATH)
    class_names = [[item.class_name for item in image.objects] for image in labels.images]
    assert class_names == [["later"], ["truth"], []]
    assert list_reasons(labels)[:2] == [SkipReason.SUPERSEDED_ANNOTATION] * 2
    assert labels.skipped[2].image_names == ("b.png",)


def test_label_studio_minimal_export():
    region = PERCENT_POLYGON | {"original_width": WIDTH, "original_height": HEIGHT}
    document = [{"id": 1, "annotator": 1, "annotation_id": 1, "image": "a.png", "label": [region]}]
    assert is_label_studio(document)
    assert_masks(parse_label_studio(document, PATH).images[0], [draw_box()])


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("/data/upload/3/0a1b2c3d-a_b.png", ("0a1b2c3d-a_b.png", "a_b.png", "a b.png")),
        ("/data/local-files/?d=set%5Cday%201/a+b.png", ("set/day 1/a+b.png",)),
        ("s3://bucket/20260101-a%20.png", ("bucket/20260101-a%20.png",)),
        ("https://example.com/caf%C3%A9.png?token=1", ("example.com/café.png",)),
    ],
)
def test_label_studio_image_names(url, expected):
    task = build_task([build_annotation([])], url)
    assert parse_label_studio([task], PATH).images[0].names == expected


def build_feature(geometry, class_name=None, object_type="annotation"):
    properties = {"objectType": object_type, "classification": class_name and {"name": class_name}}
    return {"type": "Feature", "geometry": mapping(geometry), "properties": properties}


@pytest.mark.parametrize("seed", range(5))
def test_geojson_holes_and_parts_match_shapely(seed):
    corners = np.random.default_rng(seed).integers(0, (90, 40), (30, 2))
    boxes = shapely.union_all(shapely.box(*corners.T, *(corners + 5).T))
    geometry = shapely.box(2, 2, 70, 45).symmetric_difference(boxes)
    assert shapely.get_num_interior_rings(shapely.get_parts(geometry)).max() > 2
    labels = parse_geojson(build_feature(geometry), PATH)
    assert_masks(labels.images[0], [shapely.contains_xy(geometry, X, Y)])


@pytest.mark.parametrize(
    ("parent_class", "child_type"), [(None, "cell"), ("Tumor", "cell"), (None, "annotation")]
)
def test_geojson_parent_is_no_object(parent_class, child_type):
    child = build_feature(shapely.Polygon(CORNERS), "a", child_type)
    child["nucleusGeometry"] = mapping(shapely.box(12, 7, 15, 10))
    features = [build_feature(shapely.box(0, 0, 60, 50), parent_class), child]
    features += [build_feature(shapely.box(40, 5, 45, 9), "Ignore*")]
    features += [build_feature(shapely.Point(1, 1))]
    document = {"type": "FeatureCollection", "features": features}
    labels = parse_geojson(document, PATH, (WIDTH, HEIGHT))
    assert_masks(labels.images[0], [draw_box(), draw_box(40, 5, 45, 9), draw_box(60, 0, 100, 50)])
    assert [item.is_ignored for item in labels.images[0].objects] == [False, True, True]
    assert list_reasons(labels) == [SkipReason.NO_AREA, SkipReason.PARENT_REGION]


def test_geojson_keeps_nested_classified_annotations():
    features = [
        build_feature(shapely.box(0, 0, 60, 50), "a"),
        build_feature(shapely.Polygon(CORNERS)),
    ]
    features[0]["properties"]["classification"] = {"names": ["Tumor", "Positive"]}
    objects = parse_geojson(features, PATH).images[0].objects
    assert [item.class_name for item in objects] == ["Tumor: Positive", None]


def write_rois(directory, rois):
    with zipfile.ZipFile(path := directory / "RoiSet.zip", "w") as archive:
        archive.writestr("__MACOSX/._0.roi", "metadata")
        for index, roi in enumerate(rois):
            archive.writestr(f"{index}.roi", roi if isinstance(roi, bytes) else roi.tobytes())
    return path


def build_composite(path):
    coordinates = np.float32(path)
    return ImagejRoi(roitype=ROI_TYPE.RECT, multi_coordinates=coordinates, shape_roi_size=len(path))


def test_imagej_shapes(tmp_path):
    outer = [0, 10, 5, 1, 30, 5, 1, 30, 15, 1, 10, 15, 4]
    hole = [0, 12, 7, 1, 20, 7, 1, 20, 9, 1, 12, 9, 4]
    angles = np.arange(12) * np.pi / 6
    spline = ImagejRoi.frompoints((50, 25) + 15 * np.c_[np.cos(angles), np.sin(angles)])
    spline.options |= ROI_OPTIONS.SPLINE_FIT
    rois = [
        ImagejRoi.frompoints(np.array(CORNERS)),
        ImagejRoi(roitype=ROI_TYPE.RECT, left=10, top=5, right=30, bottom=15, group=2),
        ImagejRoi(roitype=ROI_TYPE.OVAL, left=30, top=17, right=70, bottom=33),
        build_composite(outer + hole),
        build_composite([0, 10, 0, 2, 50, 80, 90, 0, 4]),
        spline,
        ImagejRoi(roitype=ROI_TYPE.LINE, x2=9, y2=9),
    ]
    path = write_rois(tmp_path, rois)
    assert is_imagej_roi(path)
    labels = parse_imagej_roi(path)
    expected = [draw_box(), draw_box(), draw_ellipse(), draw_box() & ~draw_box(12, 7, 20, 9)]
    expected += [40 - (X - 50) ** 2 / 40 > Y, draw_ellipse(0, (15, 15))]
    assert_masks(labels.images[0], expected, 0.025)
    assert [item.class_name for item in labels.images[0].objects if item.is_box] == ["group 2"]
    assert list_reasons(labels) == [SkipReason.NO_AREA]


def test_imagej_subpixel_roi_file(tmp_path):
    points = np.array(CORNERS) + 0.25
    ImagejRoi.frompoints(points).tofile(tmp_path / "a.roi")
    (item,) = parse_imagej_roi(tmp_path / "a.roi").images[0].objects
    assert item.segmentation == [points.ravel().tolist()]


def test_unreadable_imagej_files_are_refused(tmp_path, monkeypatch):
    path = write_rois(tmp_path, [b"text" * 20])
    with pytest.raises(UserError, match=r"RoiSet\.zip, 0\.roi"):
        parse_imagej_roi(path)
    monkeypatch.setattr(imagej_roi, "MAX_ROI_BYTES", 79)
    with pytest.raises(UserError, match="limit is 79"):
        parse_imagej_roi(path)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("a.png", "")
    assert not is_imagej_roi(path)
