"""The feature store on disk. docs/stores.md describes the format.

Features are filed under a digest of their image's bytes, in shards that are written once and never changed or deleted.
The index, which is replaced last, says which images the folder held. So a run that is cut short damages nothing.
"""

import json
import logging
import os
import uuid
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from sota_fast.errors import InputError
from sota_fast.files import Format

logger = logging.getLogger(__name__)

INDEX = Format("sota-fast-store", "1", "the index of a feature store")
SHARD = Format("sota-fast-features", "1", "a shard of a feature store")
INDEX_FILE = "index.safetensors"
DIGEST_BYTES = 16

Digests = NDArray[np.bytes_]  # [N], of DIGEST_BYTES each


def as_digests(values: Any) -> Digests:
    return np.array(values, f"S{DIGEST_BYTES}")


class Lookup:
    """Finds digests among others."""

    def __init__(self, known: Digests) -> None:
        self.sorted, self.firsts = np.unique(known, return_index=True)

    def __call__(self, wanted: Digests) -> NDArray[np.int64]:
        """The first position of each, or -1. An empty digest is never found."""
        if not len(self.sorted):
            return np.full(len(wanted), -1)
        at = self.sorted.searchsorted(wanted).clip(max=len(self.sorted) - 1)
        return np.where((self.sorted[at] == wanted) & (wanted != b""), self.firsts[at], -1)


@dataclass(frozen=True)
class StoredModel:
    name: str  # as --vlm or --vfm takes it
    is_vlm: bool
    key: str  # the folder of its shards. It changes if the weights behind the name do


@dataclass(frozen=True, eq=False)
class Index:
    folder: str
    models: list[StoredModel]
    paths: list[str]
    keys: Digests  # of the files' bytes
    stamps: Digests  # of what the file system says of them, by which an unchanged file need not be read

    @classmethod
    def read(cls, store: Path) -> Self:
        if not (store / INDEX_FILE).exists():
            raise InputError(
                f"{store} is not a finished feature store. Run sota-fast embed, which resumes if it was cut short."
            )
        with INDEX.reading(store / INDEX_FILE) as (arrays, metadata):
            paths = arrays["paths"].tobytes().decode("utf-8", "surrogateescape").split("\0")
            models = [StoredModel(**model) for model in json.loads(metadata["models"])]
            keys, stamps = (_digests(arrays[name]).reshape(len(paths)) for name in ("keys", "stamps"))
            return cls(json.loads(metadata["folder"]), models, paths, keys, stamps)

    @classmethod
    def read_if_any(cls, store: Path) -> Self | None:
        return cls.read(store) if (store / INDEX_FILE).exists() else None

    def write(self, store: Path) -> None:
        paths = np.frombuffer("\0".join(self.paths).encode("utf-8", "surrogateescape"), np.uint8)
        arrays = {"paths": paths, "keys": _bytes(self.keys), "stamps": _bytes(self.stamps)}
        models = json.dumps(list(map(asdict, self.models)))
        INDEX.write(store / INDEX_FILE, arrays, folder=json.dumps(self.folder), models=models)


class Shelf:
    """The shards of one model."""

    def __init__(self, store: Path, model: StoredModel) -> None:
        self.folder = store / Path(model.key).name
        self.files: list[Path] = []
        keys, stamps = [as_digests([])], [as_digests([])]
        for path in sorted(self.folder.glob("*.safetensors")):
            try:
                with SHARD.reading(path, ("keys", "stamps")) as (arrays, _):
                    pair = _digests(arrays["keys"]), _digests(arrays["stamps"]).reshape(len(arrays["keys"]))
            except InputError as error:
                logger.warning("%s, so it is not used", error)
                continue
            self.files.append(path)
            keys.append(pair[0])
            stamps.append(pair[1])
        self.starts = np.cumsum(list(map(len, keys)))  # of each file's rows
        self.keys, self.stamps = np.concatenate(keys), np.concatenate(stamps)
        self.find = Lookup(self.keys)

    def add(self, features: NDArray[np.float16], keys: Digests, stamps: Digests) -> str:
        """Write a new shard, and return its name. This object does not see it."""
        self.folder.mkdir(exist_ok=True)
        path = self.folder / f"{uuid.uuid4().hex}.safetensors"
        SHARD.write(path, {"features": features, "keys": _bytes(keys), "stamps": _bytes(stamps)})
        return os.path.join(self.folder.name, path.name)

    def places(self, keys: Digests) -> NDArray[np.int32]:
        """[N, 2]: each image's number in `files`, and its row there."""
        if (missing := int(((found := self.find(keys)) < 0).sum())) > 0:
            raise InputError(f"{self.folder} lacks the features of {missing} images. Run sota-fast embed again.")
        files = self.starts.searchsorted(found, side="right") - 1
        return np.stack([files, found - self.starts[files]], 1).astype(np.int32)


def _bytes(digests: Digests) -> NDArray[np.uint8]:
    return digests.view(np.uint8).reshape(-1, DIGEST_BYTES)


def _digests(rows: NDArray[np.uint8]) -> Digests:
    return rows.view(f"S{DIGEST_BYTES}").reshape(len(rows))
