"""The evaluation loop of a `PromptStrategy`, whose passes span the experiences of a stream."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import Any

import torch
from avalanche.training.templates.base import _experiences_parameter_as_iterable
from torch import Tensor

from cl_prompts.data.collection import Sample
from cl_prompts.data.loading.loader import ImageLoader
from cl_prompts.data.loading.pipeline import ImagePipeline
from cl_prompts.model import PromptedClassifier
from cl_prompts.scenarios.dataset import get_dataset_source
from cl_prompts.strategies.hooked_step import implements_hooks
from cl_prompts.strategies.loaders import LoadingTemplate
from cl_prompts.training.feature_cache import FeatureCache
from cl_prompts.training.query_cache import QueryCache
from cl_prompts.utils.devices import copy_to_device

# A plugin with one of these may change the model between two batches of an evaluation.
_HOOKS = [
    f"{moment}_eval_{phase}"
    for moment in ("before", "after")
    for phase in ("dataset_adaptation", "exp", "iteration", "forward")
]


class DeferredBatch(Sequence[Tensor]):
    """[images, labels, task labels] of `samples`. `load_images` runs when the images are read."""

    def __init__(
        self,
        samples: Sequence[Sample],
        pipeline: ImagePipeline,
        labels: Tensor,
        load_images: Callable[[], Tensor],
    ) -> None:
        self.samples, self.pipeline, self._load_images = samples, pipeline, load_images
        self._fields: list[Any] = [None, labels, torch.zeros_like(labels)]

    @property
    def is_loaded(self) -> bool:
        """Whether the images have been read or set, and so may differ from the samples'."""
        return self._fields[0] is not None

    def __len__(self) -> int:
        return len(self._fields)

    def __getitem__(self, index: Any) -> Any:
        if not self.is_loaded and (isinstance(index, slice) or self._fields[index] is None):
            self._fields[0] = self._load_images()
        return self._fields[index]

    def __setitem__(self, index: int, field: Tensor) -> None:
        self._fields[index] = field


@dataclass
class DeferredLoader:
    """Yields the batches of `loader` as `DeferredBatch`es on `device`."""

    loader: ImageLoader
    device: torch.device

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[DeferredBatch]:
        loader = self.loader
        for indices in loader.batches:
            samples = [loader.samples[index] for index in indices]
            labels = loader.cache.upload([sample.label for sample in samples])
            labels = copy_to_device(labels, self.device)
            yield DeferredBatch(samples, loader.pipeline, labels, partial(self._load, indices))

    def _load(self, indices: list[int]) -> Tensor:
        loader = self.loader
        (batch,) = ImageLoader(loader.samples, loader.pipeline, [indices], loader.cache)
        return copy_to_device(batch[0], self.device)


class EvaluatingTemplate(LoadingTemplate):
    """Runs Avalanche's hooks for each batch of each experience, on cached features.

    For the datasets of `load_benchmark`, the first batch that is not cached has the rest of the
    stream encoded in full batches. Other datasets, and strategies with a third-party plugin that
    hooks into evaluation, are encoded a batch at a time.

    Attributes:
        encoded_experiences: During a pass that spans experiences, the index of each image's.
    """

    model: PromptedClassifier
    encoded_experiences: list[int] | None = None

    def __init__(self, **template: Any) -> None:
        super().__init__(**template)
        self._feature_cache, self._query_cache = FeatureCache(), QueryCache()

    def __getstate__(self) -> dict[str, Any]:
        """Leave the caches out of a copy or a pickle, as their keys may hold test images."""
        return vars(self) | {"_feature_cache": FeatureCache(), "_query_cache": QueryCache()}

    def eval(self, exp_list: Any, **kwargs: Any) -> dict[str, Any]:
        experiences = _experiences_parameter_as_iterable(exp_list)
        is_iterator = isinstance(experiences, Iterator)  # the stream is read twice
        return super().eval(list(experiences) if is_iterator else experiences, **kwargs)

    def _before_eval(self, **kwargs: Any) -> None:
        super()._before_eval(**kwargs)
        if not self._feature_cache.validate(self.model):
            self._query_cache.clear_features()
        self._defers_images = not any(
            type(plugin).__module__.partition(".")[0] not in ("cl_prompts", "avalanche")
            and implements_hooks(plugin, _HOOKS)
            for plugin in self.plugins
        )

    def _before_eval_exp(self, **kwargs: Any) -> None:
        self._eval_batch_index = 0
        super()._before_eval_exp(**kwargs)

    def make_eval_dataloader(self, **kwargs: Any) -> None:
        super().make_eval_dataloader(**kwargs)
        if self._defers_images and isinstance(self.dataloader, ImageLoader):
            self.dataloader = DeferredLoader(self.dataloader, self.device)

    def _unpack_minibatch(self) -> None:
        if not isinstance(self.mbatch, DeferredBatch):
            super()._unpack_minibatch()

    def encode_test_batch(self) -> tuple[Tensor, Tensor]:
        """Return the features and the queries of `mbatch`, each [batch, width]."""
        self._eval_batch_index += 1
        batch, experience = self.mbatch, self.experience.logging()
        if not isinstance(batch, DeferredBatch) or batch.is_loaded:
            position = experience.origin_stream.name, experience.current_experience
            return self._query_cache.encode(
                self.model, self.mb_x, (*position, self._eval_batch_index)
            )
        keys = _list_cache_keys(batch.samples, batch.pipeline)
        if not all(map(self._feature_cache.has_features, keys)):
            experiences = dict.fromkeys(batch.samples, experience.current_experience)
            self._encode_samples(experiences | self._list_stream(batch.pipeline), batch.pipeline)
        return self._feature_cache.get_encoded(keys)

    def _list_stream(self, pipeline: ImagePipeline) -> dict[Sample, int]:
        """Map this rank's samples that `pipeline` would load to the index of their experience."""
        experiences: dict[Sample, int] = {}
        for experience in self.current_eval_stream:
            source = get_dataset_source(experience.dataset)
            if source is not None and source.pipelines["eval"].resize_key == pipeline.resize_key:
                shard = self.distributed.shard_items(source.samples)
                experiences |= dict.fromkeys(shard, experience.logging().current_experience)
        return experiences

    def _encode_samples(self, experiences: dict[Sample, int], pipeline: ImagePipeline) -> None:
        """Cache the features that the keys of `experiences` lack."""
        cache, samples = self._feature_cache, list(experiences)
        keys = _list_cache_keys(samples, pipeline)
        missing = [index for index, key in enumerate(keys) if not cache.has_features(key)]
        # A batch reuses its queries only if all its images have one.
        groups: dict[bool, list[int]] = {}
        for index in missing:
            needs_query = self.model.has_query and not cache.has_query(keys[index])
            groups.setdefault(needs_query, []).append(index)
        batches = [
            batch for group in groups.values() for batch in batched(group, self.eval_mb_size)
        ]
        loader = ImageLoader(samples, pipeline, batches, self.test_cache, self.workers or None)
        try:
            for indices, (images, *_) in zip(batches, loader, strict=True):
                self.encoded_experiences = [experiences[samples[index]] for index in indices]
                batch_keys = [keys[index] for index in indices]
                cache.encode(self.model, copy_to_device(images, self.device), batch_keys)
        finally:
            self.encoded_experiences = None


def _list_cache_keys(samples: Iterable[Sample], pipeline: ImagePipeline) -> list[Hashable]:
    resize_key = pipeline.resize_key
    return [(sample, resize_key) for sample in samples]
