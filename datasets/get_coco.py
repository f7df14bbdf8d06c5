#!/usr/bin/env python
"""Downloads COCO 2017 into the layout that Detectron2 expects. Extracted archives are skipped."""

import argparse
import os
import shutil
from pathlib import Path

from torchvision.datasets.utils import download_and_extract_archive

ARCHIVES = {
    "train": ["annotations/annotations_trainval2017.zip", "zips/train2017.zip"],
    "val": ["annotations/annotations_trainval2017.zip", "zips/val2017.zip"],
    "test-dev": ["annotations/image_info_test2017.zip", "zips/test2017.zip"],
}


def download_archive(url: str, root: Path) -> None:
    """Download the archive and extract it into `root`, unless an earlier call completed that."""
    marker_path = root / f".{Path(url).stem}.done"
    if not marker_path.exists():
        download_directory = root / ".download"
        # torchvision would treat a partial download as complete.
        shutil.rmtree(download_directory, ignore_errors=True)
        download_and_extract_archive(url, download_directory, root)
        shutil.rmtree(download_directory)
        marker_path.touch()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--splits", nargs="+", choices=ARCHIVES, default=["train", "val"])
    parser.add_argument(
        "--root", type=Path, default=os.environ.get("DETECTRON2_DATASETS", "datasets")
    )
    parser.add_argument("--mirror", default="http://images.cocodataset.org")
    arguments = parser.parse_args()
    for split in arguments.splits:
        for archive in ARCHIVES[split]:
            download_archive(f"{arguments.mirror}/{archive}", arguments.root / "coco")


if __name__ == "__main__":
    main()
