"""Digests of image contents, for detecting duplicates and changed data."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from cl_prompts.data.collection import Sample, truncate_digest
from cl_prompts.data.sources import EncodedImage, hash_image
from cl_prompts.utils.console import create_progress_bar
from cl_prompts.utils.errors import UserError

_REFERENCE_SAMPLE_COUNT = 256


def hash_files(paths: Sequence[EncodedImage], cache: dict[EncodedImage, int]) -> list[int]:
    """Return the content digest of each of `paths`. Files absent from `cache` are added to it."""
    uncached = [path for path in dict.fromkeys(paths) if path not in cache]
    if uncached:
        try:
            with ThreadPoolExecutor() as pool:
                digests = map(truncate_digest, pool.map(hash_image, uncached))
                bar = create_progress_bar(
                    digests, desc="Hashing images", total=len(uncached), delay=2
                )
                cache.update(zip(uncached, bar, strict=True))
        except OSError as error:
            raise UserError(f"Cannot read the image {error.filename}: {error.strerror}") from error
    return [cache[path] for path in paths]


def hash_samples(samples: Sequence[Sample], cache: dict[EncodedImage, int]) -> list[int]:
    """Return the digest of each of `samples`, hashing those that have none and updating `cache`."""

    def get_digest(sample: Sample) -> int:
        if not isinstance(sample.source, np.ndarray):
            return cache[sample.source]
        return truncate_digest(hashlib.sha256(sample.source.tobytes()).hexdigest())

    unhashed = [sample.source for sample in samples if not sample.digest]
    hash_files([source for source in unhashed if not isinstance(source, np.ndarray)], cache)
    return [sample.digest or get_digest(sample) for sample in samples]


def select_reference_indices(sample_count: int) -> range:
    """Return at most 256 evenly spaced indices below `sample_count`.

    Every run on an official data set hashes these samples, regardless of its seed.
    """
    return range(0, sample_count, sample_count // _REFERENCE_SAMPLE_COUNT + 1)


def hash_subsets(subsets: Iterable[Iterable[tuple[str | int, int]]]) -> dict[str, str]:
    """Combine (identifier, digest) pairs of `subsets` into the `content_sha256` of a run's config.

    The result maps the hash of each subset's identifiers to the hash of its contents, so runs that
    use different subsets can be compared on their common ones.
    """
    hashes = {}
    for entries in map(sorted, subsets):
        identifiers = json.dumps([identifier for identifier, _ in entries])
        subset_id = hashlib.sha256(identifiers.encode()).hexdigest()[:16]
        hashes[subset_id] = hashlib.sha256(json.dumps(entries).encode()).hexdigest()
    return hashes
