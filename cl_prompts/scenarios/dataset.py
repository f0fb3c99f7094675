"""An Avalanche dataset that exposes its samples, unless its transforms have been replaced."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from avalanche.benchmarks.utils import (
    DataAttribute,
    TaskAwareClassificationDataset,
    concat_datasets,
)
from avalanche.benchmarks.utils.transform_groups import TransformGroups
from PIL.Image import Image
from torch.utils.data import Dataset

from cl_prompts.data.collection import Sample
from cl_prompts.data.images import read_image
from cl_prompts.data.loading.pipeline import ImagePipeline


@dataclass(frozen=True, eq=False)
class DatasetSource(Dataset[tuple[Image, int]]):
    """A dataset's `samples`, with the pipelines of its transform groups and the current `group`."""

    samples: list[Sample]
    pipelines: dict[str, ImagePipeline]
    group: str

    @property
    def pipeline(self) -> ImagePipeline:
        return self.pipelines[self.group]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Image, int]:
        return self.read_sample(index, self.pipeline.min_side), self.samples[index].label

    def read_sample(self, index: int, min_side: int | None = None) -> Image:
        """Return `read_image` of the sample at `index`, by default at its full size."""
        pixel_max = self.pipeline.preprocessing.pixel_max
        return read_image(self.samples[index].source, pixel_max, min_side=min_side)


class ImageDataset(TaskAwareClassificationDataset):
    """Items are (image [3, size, size], label, 0), so no task id is revealed."""

    # Paired with its owner, as Avalanche changes transforms on a shallow copy.
    _source: tuple[object, DatasetSource] | None = None
    class_names: Sequence[str] = ()

    @classmethod
    def build(cls, source: DatasetSource, first_id: int = 0) -> Self:
        """Wrap `source`. Its attribute `sample_ids` counts up from `first_id`."""
        count = len(source)
        attributes = [
            DataAttribute([sample.label for sample in source.samples], "targets"),
            # Without task labels, several of Avalanche's plugins and metrics crash.
            DataAttribute([0] * count, "targets_task_labels", use_in_getitem=True),
            DataAttribute(list(range(first_id, first_id + count)), "sample_ids"),
        ]
        groups = TransformGroups({name: (each, None) for name, each in source.pipelines.items()})
        dataset = cls([source], data_attributes=attributes, transform_groups=groups)
        dataset._source = dataset, source
        return dataset.with_transforms(source.group)  # the constructor ignores a `current_group`

    def with_transforms(self, group_name: str) -> Self:
        dataset = super().with_transforms(group_name)
        source = get_dataset_source(self)
        if source is not None and group_name in source.pipelines:
            dataset._source = dataset, replace(source, group=group_name)
        return dataset

    def subset(self, indices: Sequence[int]) -> Self:
        dataset = super().subset(indices)
        dataset.class_names = self.class_names
        if (source := get_dataset_source(self)) is not None:
            dataset._source = dataset, replace(source, samples=[source.samples[i] for i in indices])
        return dataset


def concatenate_datasets(datasets: Sequence[Any]) -> Any:
    """Join `datasets`, as an `ImageDataset` if they all are and have the same pipeline."""
    sources = [source for each in datasets if (source := get_dataset_source(each)) is not None]
    if len(sources) < len(datasets) or any(s.pipeline != sources[0].pipeline for s in sources):
        return concat_datasets(datasets)
    samples = [sample for source in sources for sample in source.samples]
    return ImageDataset.build(replace(sources[0], samples=samples))


def attach_targets(experience: Any) -> Any:
    """Return `experience` if its dataset has `targets`, else a copy that has read them from it."""
    if hasattr(experience.dataset, "targets"):
        return experience
    items, labelled = experience.dataset.eval(), copy.copy(experience)
    labels = [int(items[index][1]) for index in range(len(items))]
    labelled._dataset = experience.dataset.update_data_attribute("targets", labels)  # no setter
    return labelled


def get_dataset_source(dataset: Any) -> DatasetSource | None:
    """Return the source of `dataset` if it is an `ImageDataset` with its original transforms."""
    owner, source = getattr(dataset, "_source", None) or (None, None)
    return source if owner is dataset else None
