"""A sample to try the command on: drawings of shapes, made on the spot."""

import math
import random
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image, ImageDraw

# The corners' distances from the centre, at equal angles round it.
_OUTLINES = {"circle": [1.0] * 90, "square": [1.0] * 4, "star": [1.0, 0.4] * 5, "triangle": [1.0] * 3}
_DRAWINGS_PER_SHAPE = 12
_SIDE = 224


@contextmanager
def sample_folder() -> Iterator[Path]:
    """A temporary folder with one subfolder for each shape. The drawings are the same every time."""
    chance = random.Random(0)
    with tempfile.TemporaryDirectory(prefix="sota-fast-") as scratch:
        root = Path(scratch, "drawings")
        for shape, outline in _OUTLINES.items():
            Path(root, shape).mkdir(parents=True)
            for number in range(_DRAWINGS_PER_SHAPE):
                _draw(outline, chance).save(Path(root, shape, f"{number:02}.png"))
        yield root


def _draw(outline: list[float], chance: random.Random) -> Image.Image:
    """The shape in a random colour, size, place and tilt, on a pale ground."""
    x, y = (chance.uniform(0.42, 0.58) * _SIDE for _ in range(2))
    radius = chance.uniform(0.25, 0.4) * _SIDE
    step = math.tau / len(outline)
    first = step / 2 + chance.uniform(-0.2, 0.2)  # measured from straight down, so that the shape stands on its base
    corners = [
        (x + radius * reach * math.sin(first + i * step), y + radius * reach * math.cos(first + i * step))
        for i, reach in enumerate(outline)
    ]
    image = Image.new("RGB", (_SIDE, _SIDE), f"hsl({chance.randrange(360)}, 50%, 92%)")
    ImageDraw.Draw(image).polygon(corners, fill=f"hsl({chance.randrange(360)}, 70%, 40%)")
    return image
