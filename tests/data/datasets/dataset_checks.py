"""Reads a data set as the commands do, and compares it with the samples that were written."""

from collections import Counter

from write_formats import HEIGHT, WIDTH

from mp_polarmask.data.annotations import EdgeAnnotations
from mp_polarmask.data.catalog import finalize_annotation_sets
from mp_polarmask.data.datasets import ReaderOptions, read_labels


def read_dataset(path, **options):
    reader_options = ReaderOptions(**{"boxes": "ignore"} | options)
    dataset = read_labels(path, reader_options)
    finalize_annotation_sets(dataset.annotation_sets, reader_options)
    for diagnostics in dataset.diagnostics:
        diagnostics.raise_if_fatal()
    return dataset


def list_records(dataset):
    return [(labels, record) for labels in dataset.annotation_sets for record in labels.records]


def count_problems(dataset):
    reports = [entry for item in dataset.diagnostics for entry in item.build_report()]
    return sum((Counter({entry["kind"]: entry["count"]}) for entry in reports), Counter())


def count_split_images(dataset):
    return Counter(labels.split for labels, _ in list_records(dataset))


def count_classes(dataset):
    return Counter(
        labels.categories[item["category_id"]]
        for labels, record in list_records(dataset)
        for item in record["annotations"]
        if not item["iscrowd"]
    )


def list_actual_instances(dataset):
    """Return, for each image, its sorted (class name, mask) pairs."""
    images = []
    for labels, record in list_records(dataset):
        items = record["annotations"]
        masks = EdgeAnnotations.from_annotations(items).to_masks(HEIGHT, WIDTH)
        names = [labels.categories[item["category_id"]] for item in items]
        images.append(sorted(zip(names, (mask.tobytes() for mask in masks))))
    return sorted(images)


def list_expected_instances(samples, has_classes=True):
    return sorted(
        sorted((i.class_name if has_classes else "object", i.mask.tobytes()) for i in s.instances)
        for s in samples
    )
