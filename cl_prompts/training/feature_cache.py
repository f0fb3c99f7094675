"""The features of test images, by sample: encoded in full batches, and once while they hold."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from cl_prompts.heads.base import pad_rows
from cl_prompts.model import PromptedClassifier


class FeatureCache:
    """Caches by a key that determines an image's pixels, so a hit needs no image.

    A query stays valid, as the tower is frozen. Features do until `validate` finds a change.
    """

    def __init__(self) -> None:
        self._rows: dict[Hashable, int] = {}
        self._current_keys: set[Hashable] = set()  # those whose features are valid
        self._features = self._queries = torch.empty(0, 0)
        self._adapted_task_count = 0
        self._prompt_values = torch.empty(0)

    def validate(self, model: PromptedClassifier) -> bool:
        """Return whether `model` encodes as at the last call, and drop the features if not."""
        tensors = *model.prompts.parameters(), *model.prompts.buffers()
        empty = torch.empty(0, device=model.tower.device)
        values = torch.cat([empty, *(tensor.detach().flatten().float() for tensor in tensors)])
        is_valid = (
            not model.tower.is_trainable
            and model.adapted_task_count == self._adapted_task_count
            and torch.equal(values, self._prompt_values.to(values.device))
        )
        self._adapted_task_count, self._prompt_values = model.adapted_task_count, values
        if not is_valid:
            self._current_keys = set()
        return is_valid

    def has_query(self, key: Hashable) -> bool:
        return key in self._rows

    def has_features(self, key: Hashable) -> bool:
        return key in self._current_keys

    def get_encoded(self, keys: Sequence[Hashable]) -> tuple[Tensor, Tensor]:
        """Return the features and the queries of `keys`, each [keys, width]."""
        rows = [self._rows[key] for key in keys]
        return self._features[rows], self._queries[rows]

    def encode(self, model: PromptedClassifier, images: Tensor, keys: Sequence[Hashable]) -> None:
        """Cache `model.encode(images)` at `keys`, reusing their queries if all have one."""
        has_queries = all(map(self.has_query, keys))
        rows = [self._rows.setdefault(key, len(self._rows)) for key in keys]
        features, queries = model.encode(images, self._queries[rows] if has_queries else None)
        self._features = _write_rows(self._features, rows, features)
        self._queries = _write_rows(self._queries, rows, queries)
        self._current_keys.update(keys)


def _write_rows(table: Tensor, rows: list[int], values: Tensor) -> Tensor:
    """Return `table` with `values` at `rows`. One table does not fragment the heap as many do."""
    if not len(table) or table.shape[1] != values.shape[1]:  # a head may widen its features
        table = values.new_zeros(len(table), values.shape[1])
    if max(rows) >= len(table):
        table = pad_rows(table, 2 * max(rows) + 1)
    table[rows] = values.detach()
    return table
