import re

import cv2
import numpy as np
import pycocotools.mask as mask_utils
import pytest
import tifffile
from PIL import Image
from skimage.measure import label

from mp_polarmask.data.datasets.class_lists import read_class_list
from mp_polarmask.data.datasets.mask_runs import MaskSummary
from mp_polarmask.data.datasets.mask_values import ImageMasks, MaskFile, parse_masks
from mp_polarmask.errors import UserError

ROWS, COLUMNS = np.mgrid[:40, :80]
DISCS = [np.hypot(COLUMNS - x, ROWS - 17) < 8.5 for x in (14, 39, 64)]
STRIP = ROWS >= 34
IDS = sum(number * disc for number, disc in enumerate(DISCS, 1)).astype(np.uint8)
COLORS = np.uint8([[0, 0, 0], [250, 50, 83], [140, 140, 140], [0, 0, 140]])
IGNORED = "<ignored>"


def draw_discs(values, background=0, strip=None, dtype=np.uint8):
    mask = np.array([background, *values], dtype)[IDS]
    if strip is not None:
        mask[STRIP] = strip
    return mask


def build_palette_image(indices, palette):
    image = Image.fromarray(indices).convert("P")
    image.putpalette(np.ravel(palette).tolist())
    return image


def write_mask(path, content, **tiff_options):
    if isinstance(content, Image.Image):
        content.save(path := path.with_suffix(".png"))
    elif tiff_options or content.dtype not in (np.uint8, np.uint16):
        tifffile.imwrite(path := path.with_suffix(".tif"), content, **tiff_options)
    else:
        Image.fromarray(content).save(path := path.with_suffix(".png"))
    return path


def write_masks(directory, contents, **tiff_options):
    return [
        ImageMasks([MaskFile(write_mask(directory / str(index), content, **tiff_options))])
        for index, content in enumerate(contents)
    ]


def write_class_list(directory, text):
    (directory / "classes.txt").write_text(text, "utf-8-sig", newline="\r\n")
    return read_class_list(directory / "classes.txt")


def assert_objects(image, class_names=(None, None, None), masks=DISCS, ignored=None):
    actual = [
        (IGNORED if item.is_ignored else item.class_name, mask_utils.decode(item.segmentation) > 0)
        for item in image.objects
    ]
    expected = [*zip(class_names, masks), *([] if ignored is None else [(IGNORED, ignored)])]
    assert sorted((str(name), mask.tobytes()) for name, mask in actual) == sorted(
        (str(name), mask.tobytes()) for name, mask in expected
    )


def parse_with_advice(images, condition):
    """Expect an error, and apply the option that it gives for `condition`."""
    with pytest.raises(UserError) as error:
        parse_masks(images, "set")
    option = re.search(rf"--mask-values (\S+) if {condition}", str(error.value))[1]
    return parse_masks(images, "set", mask_values=option).images[0]


@pytest.mark.parametrize("seed", range(20))
def test_regions_match_scikit_image(seed):
    generator = np.random.default_rng(seed)
    mask = generator.integers(0, 2 + seed % 4, generator.integers(1, 25, 2))
    summary = MaskSummary.from_array(mask)
    for connected, expected in ((True, label(mask)), (False, mask)):
        regions = summary.build_regions(summary.values > 0, connected=connected)
        assert sorted(summary.encode_region(region)["counts"] for region in regions) == sorted(
            mask_utils.encode(np.asfortranarray(expected == value, np.uint8))["counts"].decode()
            for value in np.unique(expected[expected > 0])
        )


THREE_OBJECTS = {
    "ids": IDS,
    "int64": IDS.astype(np.int64),
    "float ids": IDS.astype(np.float32),
    "normalized ids": IDS / np.float32(3),
    "scaled to 8 bits": IDS * 85,
    "scaled to 16 bits": IDS * np.uint16(21845),
    "multiples of 300": IDS * np.uint16(300),
    "through 255": draw_discs([254, 255, 256], dtype=np.uint16),
    "through 1000": draw_discs([999, 1000, 1001], dtype=np.uint16),
    "bool": IDS > 0,
    "white on black": draw_discs([255] * 3),
    "black on white": draw_discs([0] * 3, 255),
    "0 on 1": draw_discs([0] * 3, 1),
    "2 on 1": draw_discs([2] * 3, 1),
    "grey as RGB": np.dstack([IDS] * 3),
    "colours": COLORS[IDS],
    "colours on white": np.uint8([[255] * 3, *COLORS[1:]])[IDS],
    "black and colours on white": np.uint8([[255] * 3, *COLORS[:3]])[IDS],
    "colours on purple": np.uint8([[68, 1, 84], *COLORS[1:]])[IDS],
    "palette of one colour": build_palette_image(IDS, [[0, 0, 0]] + [[255, 0, 0]] * 3),
    "black on transparent": np.dstack([COLORS[0 * IDS], draw_discs([255] * 3)]),
    "colours on transparent": np.dstack([COLORS[(IDS + 1) % 4], draw_discs([128] * 3)]),
    "ids in alpha": np.dstack([COLORS[0 * IDS], IDS]),
    "opaque RGBA": np.dstack([COLORS[IDS], np.full_like(IDS, 255)]),
}


@pytest.mark.parametrize("name", THREE_OBJECTS)
def test_encodings_give_the_same_objects(tmp_path, name):
    labels = parse_masks(write_masks(tmp_path, [THREE_OBJECTS[name]] * 2), "set")
    assert labels.images[1].size == (80, 40)
    assert_objects(labels.images[1])


@pytest.mark.parametrize(
    "options",
    [{"photometric": "miniswhite"}, {"colormap": np.outer([0, 255, 0], range(256)).astype("u2")}],
)
def test_display_settings_do_not_change_ids(tmp_path, options):
    assert_objects(parse_masks(write_masks(tmp_path, [IDS], **options), "set").images[0])


def test_files_may_differ_in_bit_depth_and_palette_order(tmp_path):
    binary = draw_discs([1] * 3)
    palette = np.uint8([[0] * 3, [255] * 3])
    reordered = build_palette_image(1 - binary, palette[::-1])
    for contents in (
        [binary, binary * 255, binary * np.uint16(65535)],
        [build_palette_image(binary, palette), reordered],
    ):
        for image in parse_masks(write_masks(tmp_path, contents), "set").images:
            assert_objects(image)


def test_binary_masks_are_split_even_if_few_have_two_objects(tmp_path):
    images = write_masks(tmp_path, [draw_discs([255, 0, 0])] * 22 + [draw_discs([255] * 3)] * 2)
    assert sum(len(image.objects) for image in parse_masks(images, "set").images) == 28
    assert_objects(parse_masks(images, "set", shapes="as-drawn").images[-1], [None], [IDS > 0])


@pytest.mark.parametrize(
    ("value", "dtype"), [(255, "u1"), (-1, "i4"), (10000, "u2"), (65535, "u2"), (-100, "i2")]
)
def test_ignore_values_become_ignore_regions(tmp_path, value, dtype):
    images = write_masks(tmp_path, [draw_discs([1, 2, 3], strip=value, dtype=dtype)])
    labels = parse_masks(images, "set")
    assert_objects(labels.images[0], ignored=STRIP)
    assert f"ignored: {value}" in labels.notes[0]
    image = parse_masks(images, "set", mask_values="ignore=none").images[0]
    assert_objects(image, [None] * 4, [*DISCS, STRIP])


@pytest.mark.parametrize("shapes", ["auto", "as-drawn", "connected"])
def test_class_instance_ids_give_classes(tmp_path, shapes):
    mots = draw_discs([1001, 2001, 2002], strip=10000, dtype=np.uint16)
    cityscapes = draw_discs([24000, 26000, 26001], 7, strip=26, dtype=np.uint16)
    cityscapes[:4] = 23
    for mask, class_names in ((mots, ["1", "2", "2"]), (cityscapes, ["24", "26", "26"])):
        image = parse_masks(write_masks(tmp_path, [mask]), "set", shapes=shapes).images[0]
        assert_objects(image, class_names, ignored=STRIP)


@pytest.mark.parametrize("shapes", ["auto", "connected"])
@pytest.mark.parametrize(
    "kind", ["blurred", "inverted", "red", "float", "alpha", "jpeg", "resized"]
)
def test_soft_edges_are_thresholded(tmp_path, kind, shapes):
    binary = draw_discs([255] * 3)
    soft = cv2.GaussianBlur(binary, (0, 0), 1)
    zeros = np.zeros_like(soft)
    content = {
        "blurred": soft,
        "inverted": 255 - soft,
        "red": np.dstack([soft, zeros, zeros]),
        "float": soft / np.float32(255),
        "alpha": np.dstack([zeros, zeros, zeros, soft]),
        "jpeg": cv2.imdecode(cv2.imencode(".jpg", binary)[1], cv2.IMREAD_GRAYSCALE),
        "resized": cv2.resize(cv2.resize(binary, (160, 80)), (80, 40)),
    }[kind]
    image = parse_masks(write_masks(tmp_path, [content] * 2), "set", shapes=shapes).images[0]
    assert [item.class_name for item in image.objects] == [None] * 3
    for item, disc in zip(image.objects, DISCS):
        assert (mask_utils.decode(item.segmentation) != disc).sum() <= 0.04 * disc.sum()


def test_thin_objects_are_not_soft_edges(tmp_path):
    mask = np.zeros_like(IDS)
    mask[5], mask[9], mask[:, 70] = 85, 170, 255
    image = parse_masks(write_masks(tmp_path, [mask[:, :75]]), "set", shapes="as-drawn").images[0]
    assert_objects(image, masks=[mask[:, :75] == value for value in (85, 170, 255)])


def test_interpolated_instance_ids_are_refused(tmp_path):
    images = write_masks(tmp_path, [cv2.GaussianBlur(IDS * 85, (3, 3), 1)])
    with pytest.raises(UserError, match="nearest-neighbour"):
        parse_masks(images, "set")


def test_advice_resolves_the_background(tmp_path):
    images = write_masks(tmp_path, [IDS + 1])
    assert_objects(parse_with_advice(images, "it is the background"))
    images = write_masks(tmp_path, [draw_discs([0, 1, 2], -1, dtype=np.int32)])
    assert_objects(parse_with_advice(images, "it is the background"))
    membranes = (COLUMNS == 26) | (COLUMNS == 53)
    images = write_masks(tmp_path, [np.uint8(~membranes * 255)])
    cells = [label(~membranes) == number for number in (1, 2, 3)]
    assert_objects(parse_with_advice(images, "it is not"), masks=cells)


def test_advice_resolves_255_and_multiples_of_1000(tmp_path):
    images = write_masks(tmp_path, [draw_discs([10, 120, 255])])
    assert_objects(parse_with_advice(images, "it is an object"))
    assert_objects(parse_with_advice(images, "it marks"), [None] * 2, ignored=DISCS[2])
    for values in ([1000, 2000, 3000], [1, 2, 1001], [4312, 4313, 4320]):
        images = write_masks(tmp_path, [draw_discs(values, dtype=np.uint16)])
        assert_objects(parse_with_advice(images, "each is"))
    assert_objects(parse_with_advice(images, "they are class"), ["4"] * 3)


def test_one_inverted_file_is_named(tmp_path):
    images = write_masks(tmp_path, [draw_discs([255] * 3)] * 3 + [draw_discs([0] * 3, 255)])
    with pytest.raises(UserError, match=r"3\.png appears to be 255"):
        parse_masks(images, "set")


def test_class_masks_need_a_flag_or_a_class_list(tmp_path):
    values = [[1, 1, 2], [2, 2, 2], [2, 2, 2], [1, 1, 1]]
    images = write_masks(tmp_path, map(draw_discs, values))
    with pytest.raises(UserError, match="--shapes connected"):
        parse_masks(images, "set")
    assert_objects(parse_masks(images, "set", shapes="connected").images[0], "112")
    texts = ["background\ncat\ndog\n", "cat\ndog\n\n", "__ignore__\n_background_\ncat\ndog"]
    for text in [*texts, "0 background\n1 cat\n2 dog", "2: dog\n1: cat"]:
        labels = parse_masks(images, "set", class_list=write_class_list(tmp_path, text))
        assert_objects(labels.images[0], ["cat", "cat", "dog"])
    class_list = write_class_list(tmp_path, "cat")
    with pytest.raises(UserError, match="has the class 2"):
        parse_masks(images, "set", shapes="connected", class_list=class_list)


def test_class_list_does_not_make_counting_ids_classes(tmp_path):
    images = write_masks(tmp_path, map(draw_discs, [[1, 2, 3], [1, 2, 0], [1, 0, 0]]))
    labels = parse_masks(images, "set", class_list=write_class_list(tmp_path, "a\nb"))
    assert_objects(labels.images[0])
    with pytest.raises(UserError, match="--shapes as-drawn"):
        parse_masks(images, "set", class_list=write_class_list(tmp_path, "a\nb\nc"))


def test_class_mask_names_the_instances(tmp_path):
    text = "# label:color_rgb:parts:actions\nbackground:0,0,0::\nnut:250,50,83::\nM:8:140,140,140::"
    files = [MaskFile(write_mask(tmp_path / "instances", IDS))]
    for encode in (lambda mask: COLORS[mask], lambda mask: build_palette_image(mask, COLORS)):
        images = [
            ImageMasks(files, write_mask(tmp_path / str(index), encode(draw_discs(values))))
            for index, values in enumerate([[2, 2, 2], [2, 1, 2]])
        ]
        labels = parse_masks(images, "set", class_list=write_class_list(tmp_path, text))
        assert_objects(labels.images[0], ["M:8"] * 3)
        assert_objects(labels.images[1], ["M:8", "nut", "M:8"])


def test_each_object_may_have_a_file(tmp_path):
    masks = [DISCS[0] | DISCS[2], DISCS[1], DISCS[1] | STRIP]
    for values in ([255] * 3, [1, 2, 255]):
        paths = [
            write_mask(tmp_path / str(index), np.uint8(mask * value))
            for index, (mask, value) in enumerate(zip(masks, values))
        ]
        image = parse_masks([ImageMasks([MaskFile(path) for path in paths])], "set").images[0]
        assert_objects(image, masks=masks)
    images = [ImageMasks([MaskFile(paths[0], "cat"), MaskFile(paths[1], "dog")])]
    with pytest.raises(UserError, match="each class has a directory"):
        parse_masks(images, "set")
    assert_objects(parse_masks(images, "set", shapes="connected").images[0], ["cat", "dog", "cat"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (IDS * np.float32(1.5), "neither integers"),
        (np.random.default_rng(0).integers(0, 255, (128, 128), np.uint8), "photograph"),
        (np.stack([IDS.astype(np.int32)] * 6), "several pages"),
    ],
)
def test_files_that_are_not_masks_are_refused(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        parse_masks(write_masks(tmp_path, [content]), "set")


@pytest.mark.parametrize("text", ["binary", "plain,soft", "ignore=", "ignore=1,background=1"])
def test_invalid_options_are_refused(text):
    with pytest.raises(UserError, match="--mask-values"):
        parse_masks([], "set", mask_values=text)


def test_stated_ignore_value_adds_to_the_conventional_ones(tmp_path):
    images = write_masks(tmp_path, [draw_discs([1, 2, 3], strip=-1, dtype=np.int32)])
    image = parse_masks(images, "set", mask_values="ignore=3").images[0]
    assert_objects(image, [None] * 2, ignored=STRIP | DISCS[2])


def test_class_list_names_class_instance_ids(tmp_path):
    images = write_masks(tmp_path, [draw_discs([2000, 2001, 3000], 1, strip=2, dtype=np.uint16)])
    labels = parse_masks(images, "set", class_list=write_class_list(tmp_path, "road\ncar\nbus"))
    assert_objects(labels.images[0], ["car", "car", "bus"], ignored=STRIP)


@pytest.mark.parametrize("text", ["", "title\nbackground:0,0,0::", "nut:250,n/a,83::"])
def test_malformed_class_lists_are_refused(tmp_path, text):
    with pytest.raises(UserError, match="class list"):
        write_class_list(tmp_path, text)


def test_binary_masks_among_id_masks_are_not_ignore_regions(tmp_path):
    images = write_masks(tmp_path, [IDS, IDS, draw_discs([255, 255, 255])])
    with pytest.raises(UserError, match=r"255 occurs only in files without other objects.*2\.png"):
        parse_masks(images, "set")
    labels = parse_masks(images, "set", mask_values="ignore=255")
    assert [item.is_ignored for item in labels.images[2].objects] == [True]


def test_two_recurring_values_with_three_regions_may_be_classes(tmp_path):
    with pytest.raises(UserError, match="--shapes connected"):
        parse_masks(write_masks(tmp_path, [draw_discs([1, 2, 1])] * 4), "set")


def test_the_advice_for_a_trimap_mentions_its_outline(tmp_path):
    outline = cv2.dilate(IDS, np.ones((7, 7))) > IDS
    images = write_masks(tmp_path, [np.where(outline, 3, draw_discs([1, 1, 1], 2))])
    with pytest.raises(UserError, match=r"\(1, 3\) marks outlines.*append ,ignore=VALUE"):
        parse_masks(images, "set")
    labels = parse_masks(images, "set", mask_values="background=2,ignore=3")
    assert_objects(labels.images[0], ignored=outline)
