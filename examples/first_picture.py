"""Segments a public-domain image from Matplotlib with the bundled pretrained model."""

from pathlib import Path

import matplotlib

from mp_polarmask import predict_files

IMAGE_PATH = Path(matplotlib.get_data_path(), "sample_data/grace_hopper.jpg")
OUTPUT_DIRECTORY = Path("output/demo")

if __name__ == "__main__":
    print(predict_files(inputs=IMAGE_PATH, output_directory=OUTPUT_DIRECTORY, overwrite=True))
    print(f"Wrote the visualization to {(OUTPUT_DIRECTORY / IMAGE_PATH.name).absolute()}")
