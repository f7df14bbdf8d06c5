"""Finds the images that are masks, and pairs them with the images that they label."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from ...errors import UserError
from ..image_io import read_stored_values
from .class_lists import CLASS_LIST_NAMES, read_class_list
from .coco_builder import CocoDocument
from .inventory import Status
from .label_files import Format
from .label_sources import (
    NO_IMAGE,
    LabelledImage,
    LabelSource,
    ParsedSource,
    ReaderContext,
    find_common_directory,
)
from .mask_pixels import LOSSLESS_SUFFIXES
from .mask_values import ImageMasks, MaskFile, parse_masks
from .naming import MASK_WORDS, ROLE_WORDS, Layout, is_visualization_directory, split_words
from .pairing import AmbiguousImageError, Match

_WORD = rf"(?:cp_)?(?:{'|'.join(sorted(MASK_WORDS))})(?:_?ids)?"
_PREFIX = re.compile(rf"^{_WORD}(?:[-_. ]|(?=\d))|^masks?$", re.I)
_SUFFIX = re.compile(
    rf"_gt(?:Fine|Coarse)_\w+$|(?:[-_. ]{_WORD})+(?=(?:[-_. ]?\d+)?$)|(?<=\d)(?:mask|label)s?$",
    re.I,
)
_NUMBER_SUFFIX = re.compile(r"[-_. ]*\(?\d+\)?$")
_INSTANCE_WORDS = {"instance", "instances", "inst", "object", "objects"}
_CLASS_WORDS = {"class", "classes", "semantic"}
_MASK_DIRECTORY_WORDS = MASK_WORDS | {"labeled", "labelled"}
_IMAGE_WORDS = {"image", "images", "img", "imgs"}
_MIN_CONSTANT_FRACTION = 0.8  # of a mask's pixels that equal their left neighbour


class MaskSource(ParsedSource):
    """Masks whose values mean the same. Their pixels are read only if the source is used."""

    def __init__(self, path: Path, context: ReaderContext, class_list: Path | None) -> None:
        super().__init__(Format.MASKS, path, context.layout)
        self.context = context
        self.class_list = class_list

    def build_documents(self) -> list[CocoDocument]:
        images = [image for image in self.images.values() if image.label_paths]
        layers = [self._select_layers(image.label_paths) for image in images]
        has_class_directories = any(len({p.parent for p in paths}) > 1 for paths, _ in layers)
        masks = [
            ImageMasks(
                [MaskFile(p, p.parent.name if has_class_directories else None) for p in paths],
                class_mask,
            )
            for paths, class_mask in layers
        ]
        if masks:
            labels = parse_masks(
                masks,
                str(self.path),
                shapes=self.context.options.shapes,
                mask_values=self.context.options.mask_values,
                class_list=read_class_list(self.class_list) if self.class_list else None,
                is_named_semantic=all(self._is_class_layer(paths[0]) for paths, _ in layers),
                legacy_reading=self.context.options.legacy_reading,
            )
            self.add_parser_notes(labels)
            for image, parsed in zip(images, labels.images):
                image.objects = parsed.objects
                image.size = parsed.size
        return super().build_documents()

    def _select_layers(self, paths: Sequence[Path]) -> tuple[list[Path], Path | None]:
        """Return one image's instance masks and its class mask, and ignore other renderings.

        Files belong to one layer if their names and directories have the same role words.
        """
        layers: dict[frozenset[str], list[Path]] = defaultdict(list)
        for path in paths:
            layers[self._get_layer_words(path)].append(path)
        class_layers = [key for key in layers if self._is_class_layer(layers[key][0])]
        keys = [key for key in layers if key not in class_layers] or class_layers
        keys = [key for key in keys if key & _INSTANCE_WORDS] or keys
        if keys[0] & _INSTANCE_WORDS:  # Cityscapes's `instanceTrainIds` is derived.
            keys = [key for key in keys if not any(other < key for other in keys)]
        selected = layers[keys[0]]
        directories = {path.parent for path in selected}
        are_class_directories = len({directory.parent for directory in directories}) == 1 and all(
            set(split_words(directory.name)) - ROLE_WORDS for directory in directories
        )
        if len(keys) > 1 or (len(directories) > 1 and not are_class_directories):
            other = layers[keys[1]][0] if len(keys) > 1 else selected[-1]
            raise UserError(
                f"{selected[0]} and {other} are different masks of one image. Keep one kind, or "
                "name its directory and the image directory."
            )
        class_masks = [path for key in class_layers if key != keys[0] for path in layers[key]]
        class_mask = class_masks[0] if len(class_masks) == 1 else None
        for path in set(paths) - {*selected, class_mask}:
            del self.label_files[path]
            self.context.inventory.ignore([path], "another rendering of an instance mask")
        return selected, class_mask

    def _get_layer_words(self, path: Path) -> frozenset[str]:
        names = self.layout.get_components(path.parent) or [path.parent.name]
        words = {word for name in names for word in split_words(name)} & ROLE_WORDS
        affix = _SUFFIX.search(path.stem) or _PREFIX.search(path.stem)
        return frozenset(words.union(split_words(affix[0]) if affix else ()))

    def _is_class_layer(self, path: Path) -> bool:
        words = self._get_layer_words(path)
        return bool(words & _CLASS_WORDS) and not words & _INSTANCE_WORDS


def compute_mask_scores(images: Sequence[Path], layout: Layout) -> dict[Path, int]:
    """Count the signs that an image is a mask, for each image that has any.

    A mask has more than its image, so a word in a common ancestor such as `cell_segmentation`
    decides nothing. The signs are mask words in directory names, a mask word before or after the
    file's stem, and being the PNG beside an image with the same stem, as QuPath's tiles are.
    """
    other_stems = {(p.parent, p.stem.lower()) for p in images if p.suffix.lower() != ".png"}
    siblings = defaultdict(list)
    for path in images:
        if path.suffix.lower() == ".png" and (path.parent, path.stem.lower()) in other_stems:
            siblings[path.parent].append(path)
    tile_masks = {
        path for paths in siblings.values() if _has_mask_pixels(paths[0]) for path in paths
    }
    directory_scores = {
        directory: sum(map(_score_directory_name, layout.get_components(directory)))
        for directory in {path.parent for path in images}
    }
    scores = {}
    for path in images:
        if score := directory_scores[path.parent] + _has_affix(path) + (path in tile_masks):
            scores[path] = score
    return scores


def read_mask_sources(
    context: ReaderContext, labelled_images: Collection[Path]
) -> list[LabelSource]:
    """`labelled_images` are those of the other readers, which are never masks."""
    candidates = [
        path
        for path in context.mask_scores
        if path not in labelled_images and not is_visualization_directory(path.parent)
    ]
    groups = defaultdict(list)
    for path in candidates:
        groups[_get_group(path)].append(path)
    batches: dict[tuple[str, ...], list[Path]] = defaultdict(list)
    for paths in groups.values():
        # Names alone decide only in a directory such as `masks`. Elsewhere the pixels must agree.
        is_named_mask = _is_in_mask_directory(paths[0], context.layout) or (
            _has_affix(paths[0]) and not labelled_images
        )
        if is_named_mask or _has_mask_pixels(paths[0]):
            batches[_get_batch(paths[0], context.layout)] += paths
    matches: dict[Path, Match] = {}
    object_files: set[Path] = set()
    for paths in batches.values():
        batch_matches, rule = _match_batch(paths, context)
        matches |= batch_matches
        object_files.update(() if rule is list_stem_names else batch_matches)
    pairs = context.index.select_pairs(matches)
    # A file that is a mask's image is no mask, and neither are the files like it beside it.
    image_groups = set(map(_get_group, [*pairs.values(), *labelled_images]))
    image_scores = {(image.parent, context.mask_scores.get(image, 0)) for image in pairs.values()}
    pairs = {
        mask: image
        for mask, image in pairs.items()
        if (mask.parent, context.mask_scores[mask]) not in image_scores
    }

    mask_groups = set(map(_get_group, pairs))
    image_directories = {group[0] for group in image_groups}
    for group in {_get_group(path) for paths in batches.values() for path in paths} - mask_groups:
        if group[0] not in image_directories and _has_mask_pixels(groups[group][0]):
            mask_groups.add(group)
    mask_groups -= image_groups
    unpaired = (p for p in context.files.images if p not in pairs and _get_group(p) in mask_groups)
    context.inventory.set_status(unpaired, Status.UNREAD, NO_IMAGE)
    return _build_sources(pairs, object_files, context)


def _score_directory_name(name: str) -> int:
    """`seg_masks` scores 2, `seg_images` 1, and `images` 0."""
    words = split_words(name)
    if _MASK_DIRECTORY_WORDS.isdisjoint(words):
        return 0
    return 2 if _IMAGE_WORDS.isdisjoint(words) else 1


def _remove_affix(name: str) -> str:
    return _SUFFIX.sub("", name) if _SUFFIX.search(name) else _PREFIX.sub("", name)


def list_stem_names(mask: Path) -> list[str]:
    """Return the image names that the stem of `mask` may stand for."""
    name = _remove_affix(mask.stem)
    return [name, mask.stem, name.removesuffix(".ome")]


type NamingRule = Callable[[Path], list[str]]

# The rules that derive an image's name from a mask's path. Of equally good ones, the first applies.
_NAMING_RULES: list[NamingRule] = [
    lambda mask: [_remove_affix(mask.parent.name)],
    lambda mask: [mask.parent.parent.name],
    list_stem_names,
    lambda mask: [_NUMBER_SUFFIX.sub("", _remove_affix(mask.stem))],
]


def _match_batch(
    masks: Sequence[Path], context: ReaderContext
) -> tuple[dict[Path, Match], NamingRule]:
    """Apply the rule with the most parallel matches, then the most matches, then most images."""
    results = []
    errors = []
    for rule in _NAMING_RULES:
        try:
            matches = context.index.match_files(masks, rule)
        except AmbiguousImageError as error:
            errors.append(error)
            continue
        parallel_count = sum(match.is_parallel for match in matches.values())
        rank = parallel_count, len(matches), len({match.image for match in matches.values()})
        results.append((rank, matches, rule))
        if min(rank) == len(masks):
            break
    if errors and not any(matches for _, matches, _ in results):
        raise errors[0]
    return max(results, key=lambda result: result[0])[1:]


def _build_sources(
    pairs: Mapping[Path, Path], object_files: Collection[Path], context: ReaderContext
) -> list[LabelSource]:
    """Return a source for each class list, and separate ones for files of single objects."""
    class_lists = [
        path
        for path in context.files.documents[Format.CLASS_LIST]
        if path.name.lower() in CLASS_LIST_NAMES
    ]
    nearest_lists = context.layout.find_nearest_files({mask.parent for mask in pairs}, class_lists)
    masks_by_image = defaultdict(list)
    for mask, image in pairs.items():
        masks_by_image[image].append(mask)
    groups: dict[tuple[Path | None, bool], dict[Path, list[Path]]] = defaultdict(dict)
    for image, masks in masks_by_image.items():
        groups[nearest_lists[masks[0].parent], masks[0] in object_files][image] = masks
    sources: list[LabelSource] = []
    for (class_list, _), group in groups.items():
        directory = find_common_directory([mask for masks in group.values() for mask in masks])
        source = MaskSource(directory, context, class_list)
        if class_list:
            source.label_files[class_list] = Format.CLASS_LIST
        for image, masks in group.items():
            source.add_image(image, LabelledImage(masks))
        sources.append(source)
    return sources


def _get_group(path: Path) -> tuple[Path, bool, str]:
    """Files in one group are all masks or all images."""
    return path.parent, _has_affix(path), path.suffix.lower()


def _get_batch(mask: Path, layout: Layout) -> tuple[str, ...]:
    """Return the directories above the last one with a mask word. A batch has one naming rule."""
    names = layout.get_components(mask.parent)
    indices = [i for i, name in enumerate(names) if not MASK_WORDS.isdisjoint(split_words(name))]
    return names[: indices[-1]] if indices else names


def _has_affix(path: Path) -> bool:
    return bool(_SUFFIX.search(path.stem) or _PREFIX.search(path.stem))


def _is_in_mask_directory(path: Path, layout: Layout) -> bool:
    """Whether one of the last two directories has only role words, and one is a mask word."""
    names = layout.get_components(path.parent)[-2:]
    word_sets = [set(split_words(name)) for name in names]
    return any(words & MASK_WORDS and words <= ROLE_WORDS for words in word_sets)


def _has_mask_pixels(path: Path) -> bool:
    """Whether the image is piecewise constant. An unreadable one counts, to be reported."""
    if path.suffix.lower() not in LOSSLESS_SUFFIXES:
        return False
    try:
        values = read_stored_values(path)[0].values
    except UserError:
        return True
    is_constant = (values[:, 1:] == values[:, :-1]).all(2)
    return bool(is_constant.sum() >= _MIN_CONSTANT_FRACTION * is_constant.size)
