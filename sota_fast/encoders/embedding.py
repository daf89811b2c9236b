"""Bringing a feature store up to date with a folder."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from sota_fast.encoders.encoding import EncodedImages, encode_batches, none_readable
from sota_fast.encoders.images import open_image
from sota_fast.encoders.precision import MixedPrecision
from sota_fast.encoders.protocols import ImageEncoder
from sota_fast.encoders.store import DIGEST_BYTES, Digests, Index, Lookup, Shelf, StoredModel, as_digests
from sota_fast.errors import InputError
from sota_fast.team import Team
from sota_fast.tensors import slices

# A shard ends after this long, or after that share of the time so far: a kill loses little, and the shards stay few.
SHARD_SECONDS, SHARD_SHARE, SHARD_ROWS = 5.0, 0.02, 32768
LARGE_FILE = 1 << 25


def embed_folder(
    folder: Path,
    paths: Sequence[str],
    store: Path,
    models: Sequence[StoredModel],
    load: Callable[[StoredModel], ImageEncoder],
    precision: MixedPrecision,
    batch_size: int,
    team: Team,
    progress: bool,
) -> tuple[Index, int]:
    """Returns the new index, and how many images had to be encoded. A model is loaded only if it has work."""
    earlier = Index.read_if_any(store)
    _check_owner(store, earlier, folder, paths)
    store.mkdir(parents=True, exist_ok=True)
    ours, shelves = paths[team.rank :: team.size], [Shelf(store, model) for model in models]
    keys, stamps = _identify(folder, ours, [*shelves, *([earlier] if earlier else [])], progress)

    lacks = np.stack([shelf.find(keys) < 0 for shelf in shelves], 1)
    shards, encoded = [], set()
    for lacking in np.unique(lacks[lacks.any(1)], axis=0):  # the images that the same models lack go together
        rows = {ours[row]: row for row in np.flatnonzero((lacks == lacking).all(1)).tolist()}
        encoders = [load(models[m]) for m in np.flatnonzero(lacking).tolist()]
        with closing(encode_batches(folder, list(rows), encoders, precision, batch_size, progress)) as batches:
            for shard in _in_shards(batches):
                done = [rows[path] for batch in shard for path in batch.paths]
                for at, m in enumerate(np.flatnonzero(lacking)):
                    features = torch.cat([batch.features[at] for batch in shard]).half().numpy()
                    shards.append(shelves[m].add(features, keys[done], stamps[done]))
                encoded.update(done)

    everyones = team.share((keys, stamps, shards, len(encoded)))
    keys, stamps = (np.empty(len(paths), keys.dtype) for _ in range(2))
    with team.agreeing():
        for rank, (their_keys, their_stamps, their_shards, _) in enumerate(everyones):
            if len(their_keys) != len(keys[rank :: team.size]) or not all((store / s).exists() for s in their_shards):
                raise InputError(
                    f"the ranks do not see the same {folder} and {store}. Put both on a shared file system."
                )
            keys[rank :: team.size], stamps[rank :: team.size] = their_keys, their_stamps
    whole = np.logical_and.reduce([Shelf(store, model).find(keys) >= 0 for model in models])
    if not whole.any():
        raise none_readable(folder)
    keys, stamps, names = keys[whole], stamps[whole], {model.name for model in models}
    others = [
        m
        for m in (earlier.models if earlier else [])
        if m.name not in names and (Shelf(store, m).find(keys) >= 0).all()
    ]
    index = Index(
        str(folder.resolve()), [*models, *others], [paths[i] for i in np.flatnonzero(whole).tolist()], keys, stamps
    )
    if team.rank == 0:
        index.write(store)
    return index, sum(count for *_, count in everyones)


def _check_owner(store: Path, earlier: Index | None, folder: Path, paths: Sequence[str]) -> None:
    """The folder may have moved, but a store is not taken over for other images."""
    if store.exists() and not store.is_dir():
        raise InputError(f"the store {store} is a file. Name a folder.")
    if earlier is None or earlier.folder == str(folder.resolve()):
        return
    if os.path.isdir(earlier.folder) or 2 * len(set(paths).intersection(earlier.paths)) < len(earlier.paths):
        raise InputError(f"{store} holds the features of {earlier.folder}. Give {folder} a store of its own.")


def _identify(
    folder: Path, paths: Sequence[str], seen: Sequence[Shelf | Index], progress: bool
) -> tuple[Digests, Digests]:
    """Each file's key and stamp. Only files with a new stamp are read."""
    stamps, keys = as_digests([_stamp(folder, path) for path in paths]), as_digests([b""] * len(paths))
    for source in seen:
        found = Lookup(source.stamps)(stamps)
        keys[found >= 0] = source.keys[found[found >= 0]]
    new = np.flatnonzero(keys == b"")
    with ThreadPoolExecutor() as pool:
        for some in tqdm(
            slices(0, len(new), 256), desc="Files", unit_scale=256, leave=False, delay=1, disable=not progress
        ):
            keys[new[some]] = list(pool.map(partial(_key, folder), (paths[row] for row in new[some])))
    return keys, stamps


def _stamp(folder: Path, path: str) -> bytes:
    """The change time cannot be set back, as the modification time is by copying and unpacking."""
    facts: tuple[object, ...] = (path,)
    with suppress(OSError):
        stat = os.stat(os.path.join(folder, path))
        facts = path, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return hashlib.sha256(ascii(facts).encode()).digest()[:DIGEST_BYTES]


def _key(folder: Path, path: str) -> bytes:
    """Empty for a file that cannot be read, which the decoder will then report."""
    with suppress(OSError, InputError):
        if (folder / path).is_file():
            if (folder / path).stat().st_size > LARGE_FILE:  # a whole slide is refused without being read
                with open_image(folder / path):
                    pass
            with (folder / path).open("rb") as file:
                return hashlib.file_digest(file, "sha256").digest()[:DIGEST_BYTES]
    return b""


def _in_shards(batches: Iterator[EncodedImages]) -> Iterator[list[EncodedImages]]:
    """On Ctrl-C the unfinished shard is still handed out."""
    start = last = time.monotonic()
    shard: list[EncodedImages] = []
    rows = 0
    try:
        for batch in batches:
            shard.append(batch)
            rows, now = rows + len(batch.paths), time.monotonic()
            if rows >= SHARD_ROWS or now - last >= max(SHARD_SECONDS, SHARD_SHARE * (now - start)):
                yield shard
                shard, rows, last = [], 0, now
    except KeyboardInterrupt:
        if shard:
            yield shard
        raise
    if shard:
        yield shard
