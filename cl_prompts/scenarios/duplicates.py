"""Detect images that occur in both splits, or in the training split under two labels."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain

import numpy as np

from cl_prompts.data.collection import Collection, Sample
from cl_prompts.data.digests import hash_samples
from cl_prompts.utils.errors import UserError


def find_training_copies(
    collection: Collection, train: Iterable[list[Sample]], test: Iterable[list[Sample]]
) -> set[Sample]:
    """Return the samples of `test` whose contents equal those of a sample of `train`.

    Both are grouped by task. `collection` caches the digests.
    """
    train_digests = set(hash_samples([*chain(*train)], collection.digest_cache))
    test_samples = [*chain(*test)]
    test_digests = hash_samples(test_samples, collection.digest_cache)
    pairs = zip(test_samples, test_digests, strict=True)
    return {sample for sample, digest in pairs if digest in train_digests}


def exclude_training_copies(
    collection: Collection, train: list[list[Sample]], test: list[list[Sample]]
) -> list[list[Sample]]:
    """Return `test` without `find_training_copies`. Raise `UserError` if a task becomes empty."""
    copies = find_training_copies(collection, train, test)
    for task_number, samples in enumerate(test, start=1):
        if samples and copies.issuperset(samples):
            raise UserError(
                f"All {len(samples)} test images of task {task_number} are copies of training "
                f"images, such as {_describe_source(samples[0])}. Add test images that are not "
                "in the training split."
            )
    return [[sample for sample in samples if sample not in copies] for samples in test]


def exclude_label_conflicts(
    collection: Collection, train: list[list[Sample]], class_names: list[str]
) -> list[list[Sample]]:
    """Return the tasks `train` without the images that occur under more than one label.

    `collection` caches the digests, and `class_names` is indexed by label. Raises `UserError` if a
    class of a task loses all its images.
    """
    samples = [*chain(*train)]
    digests = dict(zip(samples, hash_samples(samples, collection.digest_cache), strict=True))
    labels_by_digest = defaultdict(set)
    for sample, digest in digests.items():
        labels_by_digest[digest].add(sample.label)
    remaining = [[s for s in task if len(labels_by_digest[digests[s]]) == 1] for task in train]
    for task, remaining_task in zip(train, remaining, strict=True):
        remaining_labels = {sample.label for sample in remaining_task}
        if conflict := next((s for s in task if s.label not in remaining_labels), None):
            label = conflict.label
            other_label = min(labels_by_digest[digests[conflict]] - {label})
            raise UserError(
                f"Every training image of class {class_names[label]!r} is also in another class: "
                f"{_describe_source(conflict)} is in {class_names[other_label]!r}. "
                "Give each image one label."
            )
    return remaining


def _describe_source(sample: Sample) -> str:
    return sample.key if isinstance(sample.source, np.ndarray) else str(sample.source)
