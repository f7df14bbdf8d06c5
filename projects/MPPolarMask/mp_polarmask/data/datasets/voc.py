"""Reads Pascal VOC's bounding box XML, and split lists such as those in its `ImageSets`."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from xml.etree import ElementTree

from ...errors import UserError
from .geometry import build_rectangle
from .label_files import Format, read_lines
from .label_sources import ParsedSource
from .naming import normalize_file_name, parse_split_name, split_path
from .parsed import ParsedImage, ParsedLabels, ParsedObject, report_malformed

_SPLITS = ("test", "val", "train")  # An image in several lists gets the last of these.


def parse_voc_xml(path: Path) -> ParsedLabels:
    try:
        root = ElementTree.parse(path).getroot()
    except ElementTree.ParseError as error:
        raise UserError(f"Cannot read {path}: it is not valid XML: {error}") from error
    with report_malformed(f"the size of {path}"):
        width, height = (
            round(float(root.findtext(f"size/{key}", "").strip() or 0))
            for key in ("width", "height")
        )
    image = ParsedImage(size=(width, height))  # A size of 0 is unknown.
    for number, element in enumerate(root.findall("object"), 1):
        location = f"{path.name}, object {number}"
        with report_malformed(f"the bndbox of {path}, object {number}"):
            keys = ("xmin", "ymin", "xmax", "ymax")
            left, top, right, bottom = (float(element.findtext(f"bndbox/{k}", "")) for k in keys)
        box = build_rectangle((left, top), (right - left, bottom - top))
        image.objects.append(ParsedObject(location, element.findtext("name"), box, is_box=True))
    return ParsedLabels([image])


def apply_split_lists(source: ParsedSource, list_paths: Iterable[Path]) -> None:
    """Assign the images that have no split by `train.txt`, `val.txt` and `test.txt`.

    A row is an image's path, name or stem, or its directory's name. The lists apply below their
    own directory, or below the parent of `ImageSets`. Of several directories of lists,
    `Segmentation` comes first, and then the one that names the most images.
    """
    scopes: dict[Path, dict[Path, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for path in list_paths:
        image_sets = [parent for parent in path.parents[:2] if parent.name.lower() == "imagesets"]
        is_in_subdirectory = image_sets or path.parent.name.lower() in ("splits", "lists")
        scope = (image_sets or [path.parent])[0].parent if is_in_subdirectory else path.parent
        scopes[scope][path.parent].append(path)
    images_by_scope = defaultdict(list)
    for image, split in source.splits.items() if scopes else ():
        if not split and (nearest := next(filter(scopes.__contains__, image.parents), None)):
            images_by_scope[nearest].append(image)
    for scope, images in images_by_scope.items():
        options = {key: _match_images(images, paths) for key, paths in scopes[scope].items()}
        best = max(options, key=lambda key: (key.name.lower() == "segmentation", len(options[key])))
        if options[best]:
            source.splits |= options[best]
            source.label_files |= dict.fromkeys(scopes[scope][best], Format.SPLIT_LIST)
            unlisted_count = len(images) - len(options[best])
            note = f"The lists in {best} assign the splits."
            note += f" Images in none, which train: {unlisted_count}." if unlisted_count else ""
            source.diagnostics.notes[note] = None


def _match_images(images: Iterable[Path], list_paths: Iterable[Path]) -> dict[Path, str | None]:
    splits = {}
    for path in sorted(list_paths, key=lambda path: _SPLITS.index(parse_split_name(path.stem))):
        for components in filter(None, (split_path(line.strip()) for line in read_lines(path))):
            for name in ("/".join(components[-2:]), components[-1]):
                splits[normalize_file_name(name)] = parse_split_name(path.stem)
    matches = {}
    for image in images:
        directory = image.parent.name
        names = [f"{directory}/{image.name}", f"{directory}/{image.stem}", image.name, image.stem]
        keys = map(normalize_file_name, [*names, directory])
        if split := next(filter(None, map(splits.get, keys)), None):
            matches[image] = split
    return dict(matches)
