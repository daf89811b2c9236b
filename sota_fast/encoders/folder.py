"""Finding the images under a folder."""

import logging
import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from sota_fast.encoders.images import FORMATS, IMAGE_SUFFIXES
from sota_fast.errors import InputError

logger = logging.getLogger(__name__)


def find_images(folder: Path) -> list[str]:
    """The images at any depth, bar hidden ones: sorted paths, relative to `folder` and written with /."""
    if not folder.is_dir():
        problem = "is not a folder" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {problem}. Give the folder that holds the images.")
    images = [path.relative_to(folder) for path in _visible_files(folder) if path.suffix.lower() in IMAGE_SUFFIXES]
    if not images:
        raise InputError(f"{folder} holds no images. The formats that can be read are {', '.join(FORMATS)}.")
    return [path.as_posix() for path in sorted(images, key=lambda path: path.parts)]


def _visible_files(root: Path) -> Iterator[Path]:
    """Follow links, but enter each folder once, so that a loop ends and no image is listed twice."""
    seen = set(root.resolve().parents)  # a link that points upwards must not pull in the root's neighbours
    pending = deque([root])
    while pending:
        folder = pending.popleft()
        if (real_folder := folder.resolve()) in seen:
            continue
        seen.add(real_folder)
        try:
            names = sorted(os.listdir(folder))
        except OSError as error:
            logger.warning("skipped the folder %s: %s", folder, error.strerror)
            continue
        for path in (folder / name for name in names if not name.startswith(".")):
            if not os.path.isdir(path):
                yield path
            elif path.is_symlink():
                pending.append(path)  # links wait, so that a folder is listed under its own name if it has one here
            else:
                pending.appendleft(path)
