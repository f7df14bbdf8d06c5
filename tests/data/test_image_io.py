"""Every format and axis layout gives its stored values, or an error that names the cause."""

import cv2
import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageOps

from mp_polarmask import UserError, get_config, read_pages
from mp_polarmask.data import PolarDatasetMapper
from mp_polarmask.data.bit_depth import IntensityNormalizer
from mp_polarmask.data.datasets.diagnostics import Diagnostics
from mp_polarmask.data.datasets.image_paths import find_images
from mp_polarmask.data.image_io import read_header, read_oriented_pages, read_stored_values
from mp_polarmask.data.input_images import TRANSPARENT_FILL, load_input_image, read_image
from mp_polarmask.outputs.label_images import LabelImageWriter

GRAY = (np.arange(30 * 40).reshape(30, 40) // 5).astype(np.uint8)
RGB = np.dstack([GRAY] * 3)
RGBA = np.dstack([RGB, GRAY + 1])
GREEN_TABLE = np.outer([0, 256, 0], np.arange(256)).astype(np.uint16)
NORMALIZER = IntensityNormalizer()


def generate_values(shape, dtype=np.uint16):
    return np.random.default_rng(0).integers(1, 4000, shape).astype(dtype)


def read_all_values(path):
    return np.stack([page.values for page in read_oriented_pages(path)])


def save_rotated(path, image_format="JPEG", orientation=6):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(np.rot90(RGB)).save(path, image_format, exif=exif)


def truncate_file(path, fraction=0.75):
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * fraction)])


WRITERS = {
    "gray": lambda path: Image.fromarray(GRAY).save(path, "PNG"),
    "alpha": lambda path: Image.fromarray(RGBA).save(path, "PNG"),
    "tiff alpha": lambda path: Image.fromarray(RGBA).save(path, "TIFF"),
    "tiff gray alpha": lambda path: Image.fromarray(RGBA[..., 2:]).save(path, "TIFF"),
    "palette": lambda path: Image.fromarray(GRAY).convert("P").save(path, "PNG"),
    "quantized": lambda path: (
        Image.fromarray(RGB).quantize(method=Image.Quantize.MEDIANCUT).save(path, "PNG")
    ),
    "tiff quantized": lambda path: (
        Image.fromarray(RGB).quantize(method=Image.Quantize.MEDIANCUT).save(path, "TIFF")
    ),
    "cmyk": lambda path: Image.fromarray(RGB).convert("CMYK").save(path, "JPEG", quality=100),
    "tiff cmyk": lambda path: Image.fromarray(RGB).convert("CMYK").save(path, "TIFF"),
    "tiff ycbcr": lambda path: Image.fromarray(RGB).convert("YCbCr").save(path, "TIFF"),
    "tiff jpeg": lambda path: tifffile.imwrite(path, RGB, compression="jpeg"),
    "tiff min is white": lambda path: tifffile.imwrite(path, ~GRAY, photometric="miniswhite"),
    "16 bits": lambda path: Image.fromarray(GRAY * np.uint16(257)).save(path, "PNG"),
    "tiff 16 bits": lambda path: Image.fromarray(GRAY * np.uint16(257)).save(path, "TIFF"),
    "fractions": lambda path: Image.fromarray(GRAY / np.float32(255)).save(path, "TIFF"),
    "heic": lambda path: pillow_heif.from_pillow(Image.fromarray(RGB)).save(path, quality=-1),
    "avif": lambda path: Image.fromarray(RGB).save(path, "AVIF", quality=100),
    "webp": lambda path: Image.fromarray(RGB).save(path, "WEBP", lossless=True),
    "gif": lambda path: Image.fromarray(RGB).save(path, "GIF"),
    "bmp": lambda path: Image.fromarray(RGB).save(path, "BMP"),
    "tga": lambda path: Image.fromarray(RGB).save(path, "TGA"),
    "ppm": lambda path: Image.fromarray(RGB).save(path, "PPM"),
    "jpeg 2000": lambda path: Image.fromarray(RGB).save(path, "JPEG2000"),
    "mpo": lambda path: Image.fromarray(RGB).save(
        path, "MPO", save_all=True, append_images=[Image.new("RGB", (8, 8))]
    ),
    "exif": save_rotated,
    "tiff exif": lambda path: save_rotated(path, "TIFF"),
}


@pytest.mark.parametrize("write_file", WRITERS.values(), ids=WRITERS)
def test_formats_give_same_input_by_path_and_through_pillow(tmp_path, write_file):
    write_file(path := tmp_path / "image.jpg")
    assert np.allclose(read_image(path, NORMALIZER).astype(int), RGB, atol=3)
    with Image.open(path) as image:
        assert np.allclose(load_input_image(image, NORMALIZER).pixels.astype(int), RGB, atol=3)


ENCODERS = {
    "png": (np.uint16, imagecodecs.png_encode),
    "jpeg 2000": (np.uint16, imagecodecs.jpeg2k_encode),
    "jpeg xl": (np.uint16, lambda values: imagecodecs.jpegxl_encode(values, lossless=True)),
    "exr": (np.float32, imagecodecs.exr_encode),
    "pfm": (np.float32, lambda values: cv2.imencode(".pfm", values[..., ::-1])[1].tobytes()),
    "pnm": (np.uint16, lambda values: cv2.imencode(".pnm", values[..., ::-1])[1].tobytes()),
}


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize(("dtype", "encode"), ENCODERS.values(), ids=ENCODERS)
def test_high_bit_depth_formats_keep_values(tmp_path, dtype, encode, channel_count):
    values = generate_values((20, 24, channel_count), dtype)
    (path := tmp_path / "image").write_bytes(encode(values))
    actual = read_all_values(path)
    assert np.array_equal(actual, values[None]) and actual.dtype == dtype
    truncate_file(path)
    with pytest.raises(UserError, match="Cannot read"):
        read_all_values(path)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"P5 2 1 4095\n\x03\xe8\x0f\xff", [1000, 4095]),
        (b"P2 2 1 4095\n1000 4095\n", [1000, 4095]),
        (b"P5 2 1 65535\n\x03\xe8\x0f\xff", [1000, 4095]),
        (b"P5 2 1 100\n\x03\x64", [3, 100]),
        (b"P2 2 1 3\n1 3\n", [1, 3]),
    ],
)
def test_pgm_values_are_not_scaled_by_maxval(tmp_path, content, expected):
    (path := tmp_path / "a.pgm").write_bytes(content)
    assert read_all_values(path).ravel().tolist() == expected
    if max(expected) < 255:
        assert read_image(path, NORMALIZER)[0, 1, 0] == 255


@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i2", ">u2", "i4", "u4", "i8", "u8", "f4"])
@pytest.mark.parametrize("compression", [None, "zstd", "lzw", "packbits"])
def test_tiff_mask_keeps_dtype_and_values(tmp_path, dtype, compression):
    labels = (generate_values((9, 11)) % 3).astype(dtype)
    tifffile.imwrite(path := tmp_path / "a.tif", labels, compression=compression)
    stored, header = read_stored_values(path)
    assert np.array_equal(stored.values[..., 0], labels)
    assert stored.values.dtype == labels.dtype.newbyteorder("=")
    assert (header.width, header.height, header.page_count) == (11, 9, 1)


@pytest.mark.parametrize(
    "options",
    [
        {"colormap": GREEN_TABLE},
        {"colormap": GREEN_TABLE[:, ::-1], "imagej": True},
        {"photometric": "miniswhite", "description": "ImageJ=1.54\n", "metadata": None},
    ],
)
def test_lookup_table_changes_neither_values_nor_network_input(tmp_path, options):
    tifffile.imwrite(path := tmp_path / "a.tif", GRAY, **options)
    assert np.array_equal(read_stored_values(path)[0].values[..., 0], GRAY)
    assert np.array_equal(read_all_values(path)[0, ..., 0], GRAY)
    assert np.array_equal(read_image(path, NORMALIZER), RGB)


def test_min_is_white_does_not_change_measured_values(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", GRAY, photometric="miniswhite")
    assert np.array_equal(read_all_values(path)[0, ..., 0], GRAY)


def test_palette_png_gives_indices_as_mask_and_colors_as_image(tmp_path):
    image = Image.fromarray(GRAY % 3)
    image.putpalette([0, 0, 0, 200, 0, 0, 200, 0, 0])
    image.save(path := tmp_path / "a.png", transparency=0)
    stored, _ = read_stored_values(path)
    assert np.array_equal(stored.values[..., 0], GRAY % 3)
    assert np.array_equal(stored.alpha > 0, GRAY % 3 > 0)
    assert np.array_equal(read_all_values(path)[0, ..., 0], 200 * (GRAY % 3 > 0))


LAYOUTS = [
    *((axes, {"imagej": True}) for axes in ("CYX", "TYX", "TCYX", "TZCYX", "TYXS")),
    *((axes, {"imagej": True, "truncate": True}) for axes in ("TYX", "TCYX")),
    *((axes, {"ome": True, "photometric": "minisblack"}) for axes in ("CYX", "CTYX", "ZCTYX")),
    *((axes, {"photometric": "minisblack"}) for axes in ("CZYX", "YXC", "TYXC")),
    ("TCYX", {"imagej": True, "truncate": True, "byteorder": ">"}),
    ("TSYX", {"photometric": "rgb", "planarconfig": "separate", "compression": "zlib"}),
    ("YXC", {"photometric": "minisblack", "planarconfig": "contig", "tile": (16, 16)}),
    ("ZYX", {"photometric": "minisblack", "volumetric": True, "tile": (2, 16, 16)}),
]


@pytest.mark.parametrize(("axes", "options"), LAYOUTS, ids=str)
def test_tiff_axes_become_pages_and_channels(tmp_path, axes, options):
    lengths = {"T": 5, "Z": 4, "C": 2, "S": 3, "Y": 18, "X": 20}
    dtype = np.uint8 if "S" in axes else np.uint16
    values = generate_values([lengths[axis] for axis in axes], dtype)
    tifffile.imwrite(path := tmp_path / "a.tif", values, metadata={"axes": axes}, **options)
    order = sorted(range(len(axes)), key=lambda index: "YXCS".find(axes[index]))
    channel_count = 2 if "C" in axes else 3 if "S" in axes else 1
    expected = values.transpose(order).reshape(-1, 18, 20, channel_count)
    assert read_header(path).page_count == len(expected)
    assert np.array_equal(read_all_values(path), expected)
    truncate_file(path, 0.5)
    with pytest.raises(UserError, match="Cannot read"):
        read_all_values(path)


@pytest.mark.parametrize("shape", [(18, 20, 2), (5, 18, 20, 2), (18, 20, 1)])
def test_unnamed_last_axis_holds_channels(tmp_path, shape):
    tifffile.imwrite(path := tmp_path / "a.tif", values := generate_values(shape))
    assert np.array_equal(read_all_values(path), values.reshape(-1, *shape[-3:]))


def test_two_channels_are_red_and_green_by_path_and_through_pillow(tmp_path):
    values = np.stack([GRAY, GRAY[::-1]])
    tifffile.imwrite(path := tmp_path / "a.tif", values, imagej=True, metadata={"axes": "CYX"})
    expected = np.dstack([*values, 0 * GRAY])
    assert np.array_equal(read_image(path, NORMALIZER), expected)
    with Image.open(path) as image:
        assert np.array_equal(load_input_image(image, NORMALIZER).pixels, expected)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((18, 20, 4), {"photometric": "rgb"}),
        ((18, 20, 4), {"photometric": "minisblack", "planarconfig": "contig"}),
        ((4, 18, 20), {"imagej": True, "metadata": {"axes": "CYX"}}),
        ((18, 20, 5), {}),
    ],
)
def test_fourth_channel_is_never_dropped(tmp_path, dtype, shape, options):
    tifffile.imwrite(path := tmp_path / "a.tif", generate_values(shape, dtype), **options)
    with pytest.raises(UserError, match=rf"a\.tif: it has {min(shape)} channels"):
        read_image(path, NORMALIZER)


def test_fourth_channel_of_16_bit_array_is_never_dropped():
    with pytest.raises(UserError, match="4 channels"):
        load_input_image(generate_values((18, 20, 4)), NORMALIZER)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_pixels_under_alpha_0_do_not_affect_input(tmp_path, dtype, suffix):
    rgba = np.dstack([GRAY.T] * 4).astype(dtype)
    rgba[..., 3] = np.iinfo(dtype).max
    inputs = []
    for hidden_value in (0, np.iinfo(dtype).max):
        rgba[:9] = (hidden_value, hidden_value, 7, 0)
        imagecodecs.imwrite(path := tmp_path / f"a.{suffix}", rgba)
        with Image.open(path) as image:
            inputs += [load_input_image(source, NORMALIZER).pixels for source in (path, image)]
        inputs.append(load_input_image(next(read_pages(path)), NORMALIZER).pixels[..., ::-1])
    assert all(np.array_equal(pixels, inputs[0]) for pixels in inputs)
    assert (inputs[0][:9] == TRANSPARENT_FILL).all() and inputs[0][9:].std() > 40


def test_tiff_pages_keep_file_order_without_thumbnails(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as writer:
        for pixels in (GRAY, GRAY[::2, ::2], GRAY // 2):
            writer.write(pixels, metadata=None)
        writer.write(GRAY[::4, ::4], metadata=None, subfiletype=1)
    assert [(len(page), page.max()) for page in read_pages(path)] == [
        (30, 239),
        (15, 231),
        (30, 119),
    ]


def test_page_extracted_from_imagej_stack_is_one_image(tmp_path):
    description = "ImageJ=1.54\nimages=5\nslices=5\n"
    tifffile.imwrite(path := tmp_path / "a.tif", GRAY, description=description, metadata=None)
    assert np.array_equal(read_image(path, NORMALIZER), RGB)


def test_label_images_round_trip(tmp_path):
    pages = [generate_values((9, 3)), 100 * generate_values((9, 3), np.uint32)]
    writer = LabelImageWriter(path := tmp_path / "a.tif")
    for labels in pages:
        writer.write_page(labels)
    writer.close()
    assert np.array_equal(read_all_values(path)[..., 0], pages)
    assert np.array_equal(cv2.imread(str(path), cv2.IMREAD_UNCHANGED), pages[0])


@pytest.mark.parametrize("suffix", ["tif", "gif", "png"])
def test_pages_are_never_dropped(tmp_path, suffix):
    first, *others = (Image.fromarray(GRAY // divisor) for divisor in (1, 2, 3))
    first.save(path := tmp_path / f"a.{suffix}", save_all=True, append_images=others)
    assert [page.max() for page in read_pages(path)] == [239, 119, 79]
    with pytest.raises(UserError, match="3 pages"):
        read_image(path, NORMALIZER)


def test_tiff_without_its_last_pages_is_rejected(tmp_path):
    cv2.imwritemulti(str(path := tmp_path / "a.tif"), list(generate_values((5, 18, 20))))
    truncate_file(path)
    with pytest.raises(UserError, match="truncated"):
        read_header(path)


@pytest.mark.parametrize("name", ["gray", "tiff alpha", "jpeg 2000", "avif", "heic"])
def test_truncated_file_is_rejected(tmp_path, name):
    WRITERS[name](path := tmp_path / "a")
    truncate_file(path)
    with pytest.raises(UserError, match="Cannot read"):
        read_image(path, NORMALIZER)


@pytest.mark.parametrize("content", [b"", b"II*\0", b"not an image"])
def test_non_image_is_rejected(tmp_path, content):
    (path := tmp_path / "a.tif").write_bytes(content)
    with pytest.raises(UserError, match="Cannot read"):
        read_header(path)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientations_match_pillow(tmp_path, orientation):
    save_rotated(tmp_path / "a.png", "PNG", orientation)
    expected = ImageOps.exif_transpose(Image.open(tmp_path / "a.png"))
    assert np.array_equal(read_image(tmp_path / "a.png", NORMALIZER), expected)


@pytest.mark.parametrize("size", [(40, 30), (30, 40)])
def test_rotated_image_follows_its_annotated_size(tmp_path, size):
    save_rotated(tmp_path / "a.jpg")
    record = {"file_name": "a.jpg", "width": size[0], "height": size[1]}
    find_images([record], tmp_path, problems := Diagnostics(""))
    mapper = PolarDatasetMapper(get_config("finetune_R_18", ["INPUT.MIN_SIZE_TEST", 0]), False)
    assert not problems.build_report() and mapper(record)["image"].shape == (3, *size[::-1])


def test_180_degree_rotation_is_reported_unless_90_degree_rotation_resolves_it(tmp_path):
    save_rotated(tmp_path / "half.jpg", orientation=3)
    save_rotated(tmp_path / "quarter.jpg")
    for names, kinds in [(["half"], ["unsure_orientation"]), (["half", "quarter"], [])]:
        records = [{"file_name": f"{name}.jpg", "width": 30, "height": 40} for name in names]
        find_images(records, tmp_path, problems := Diagnostics(""))
        assert [problem["kind"] for problem in problems.build_report()] == kinds
        assert records[0].get("ignore_exif", False) == (not kinds)
