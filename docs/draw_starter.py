"""Draws docs/starter.jpg: the bundled model's predictions on two public-domain images."""

from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image
from skimage.data import astronaut

from mp_polarmask import Predictor
from mp_polarmask.outputs.visualizer import draw_instances

HEIGHT = 360


def main() -> None:
    hopper = Image.open(Path(matplotlib.get_data_path(), "sample_data/grace_hopper.jpg"))
    collins = Image.fromarray(astronaut())
    predictor = Predictor()
    panels = []
    for image, shows_rays in [(hopper, False), (collins, False), (collins, True)]:
        resized = image.resize((HEIGHT * image.width // image.height, HEIGHT))
        instances = predictor(resized)["instances"]
        panels.append(
            draw_instances(np.array(resized), instances, predictor.class_names, shows_rays)
        )
    Image.fromarray(np.hstack(panels)).save(Path(__file__).with_name("starter.jpg"), quality=88)


if __name__ == "__main__":
    main()
