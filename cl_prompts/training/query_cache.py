"""The queries and unchanged features of test batches that are known only by their pixels."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from cl_prompts.heads.base import pad_rows
from cl_prompts.model import PromptedClassifier


class _Entry(NamedTuple):
    rows: slice
    version: int | None  # the model's adapted task count, or None if it was still adapting


class QueryCache:
    """Caches by batch. A query depends only on the pixels and the frozen tower.

    Each entry has a checksum of its pixels, so a random transform or another benchmark gives a
    miss, never another image's query.
    """

    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}
        self._projection = torch.empty(0)
        # Checksums, queries and features. A small tensor for each batch would pin the C heap
        # between large temporaries, at a cost of megabytes per batch.
        self._tables: list[Tensor] = []
        self._row_count = 0

    def encode(
        self, model: PromptedClassifier, images: Tensor, cache_key: Hashable
    ) -> tuple[Tensor, Tensor]:
        """Return `model.encode(images)`, reusing what is valid of the entry at `cache_key`."""
        version = None if model.is_adapting else model.adapted_task_count
        if not model.has_query and version is None:
            return model.encode(images)
        if self._tables and self._tables[2].shape[1] != (width := model.head.feature_width):
            # Only a task that adapts changes the width, so no cached feature is still valid.
            self._tables[2] = self._tables[2].new_zeros(len(self._tables[2]), width)
        checksum, entry, query = self._compute_checksum(images), self._entries.get(cache_key), None
        if entry is not None and entry.rows.stop - entry.rows.start == len(images):
            rows = entry.rows
            cached_checksum, cached_query, cached_features = (t[rows] for t in self._tables)
            if torch.equal(cached_checksum, checksum):
                query = cached_query.clone()
                if version is not None and entry.version == version:
                    return cached_features.clone(), query
        else:
            rows = slice(self._row_count, self._row_count + len(images))
            self._row_count = rows.stop
        features, query = model.encode(images, query)
        parts = checksum, query, features
        if not self._tables or self._row_count > len(self._tables[0]):
            tables = self._tables or [part[:0] for part in parts]
            self._tables = [pad_rows(table, 2 * self._row_count) for table in tables]
        for table, part in zip(self._tables, parts, strict=True):
            table[rows] = part.detach()
        self._entries[cache_key] = _Entry(rows, version)
        return features, query

    def clear_features(self) -> None:
        """Drop the cached features, and keep the queries."""
        self._entries = {key: _Entry(entry.rows, None) for key, entry in self._entries.items()}

    def _compute_checksum(self, images: Tensor) -> Tensor:
        pixels = images.flatten(1).float()
        if len(self._projection) != pixels.shape[1]:
            generator = torch.Generator().manual_seed(0)
            self._projection = torch.randn(pixels.shape[1], 2, generator=generator).to(
                pixels.device
            )
        return pixels @ self._projection
