"""The data loaders of a `PromptStrategy`."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import torch
from torch.utils.data import BatchSampler, DataLoader

from cl_prompts.data.loading.cache import DeviceImageCache, ImageCache
from cl_prompts.data.loading.loader import ImageLoader
from cl_prompts.data.loading.samplers import (
    ReplayBatchSampler,
    SeededDataset,
    SeededSampler,
    ShardedBatchSampler,
)
from cl_prompts.scenarios.dataset import concatenate_datasets, get_dataset_source
from cl_prompts.strategies.template import EpochTemplate
from cl_prompts.utils.devices import choose_worker_count, copy_to_device, get_image_cache_capacity

_HOST_CACHE_BYTES = 2**30


class LoadingTemplate(EpochTemplate):
    """Loads this rank's shard of each batch, with `workers` threads or processes.

    Attributes:
        replayed_datasets: Each training batch gains as many images of these, drawn at random.
        max_epoch_size: The limit on the images of an epoch, if any.
    """

    adapted_dataset: Any
    replayed_datasets: Sequence[Any] = ()
    max_epoch_size: int | None = None
    dataloader: Any

    def __init__(self, *, workers: int | None, **template: Any) -> None:
        super().__init__(**template)
        self.workers = choose_worker_count(self.device) if workers is None else workers
        self.train_cache, self.test_cache = ImageCache(_HOST_CACHE_BYTES), ImageCache(0)
        if capacity_bytes := get_image_cache_capacity(self.device) // 2:
            self.train_cache = DeviceImageCache(capacity_bytes, self.device)
            self.test_cache = DeviceImageCache(capacity_bytes, self.device)

    def make_train_dataloader(self, shuffle: bool = True, **kwargs: Any) -> None:
        dataset = self.adapted_dataset
        self.workers = kwargs.get("num_workers", self.workers)
        # The papers drop a last, partial batch, unless it is the only one.
        drop_last = kwargs.get("drop_last", len(dataset) >= self.train_mb_size)
        self._sampler = SeededSampler(len(dataset), shuffle, self.max_epoch_size)
        batches: Any = BatchSampler(cast(Any, self._sampler), self.train_mb_size, drop_last)
        if self.replayed_datasets:
            task_size = len(dataset)
            dataset = concatenate_datasets([dataset, *(d.train() for d in self.replayed_datasets)])
            replayed = range(task_size, len(dataset))
            batches = ReplayBatchSampler(batches, replayed, self._sampler.generator)
        shards = ShardedBatchSampler(batches, self.distributed)
        self.dataloader = self._build_loader(dataset, "train", shards, self.train_cache)

    def _after_training_exp(self, **kwargs: Any) -> None:
        super()._after_training_exp(**kwargs)
        self.train_cache.clear()

    def eval_dataset_adaptation(self, **kwargs: Any) -> None:
        super().eval_dataset_adaptation(**kwargs)
        if self.distributed.world_size > 1:
            indices = self.distributed.shard_items(range(len(self.adapted_dataset)))
            self.adapted_dataset = self.adapted_dataset.subset(list(indices))

    def make_eval_dataloader(self, **kwargs: Any) -> None:
        self.workers = kwargs.get("num_workers", self.workers)
        self.dataloader = self.build_ordered_loader(self.adapted_dataset, self.test_cache)

    def build_ordered_loader(self, dataset: Any, cache: ImageCache | None = None) -> Iterable[Any]:
        """Return a loader of `dataset` in order, through `cache` or else the training cache."""
        batches = BatchSampler(range(len(dataset)), self.eval_mb_size, drop_last=False)
        return self._build_loader(dataset, "eval", batches, cache or self.train_cache)

    def build_torch_loader(self, dataset: Any, **options: Any) -> DataLoader[Any]:
        """Return a `DataLoader` of `dataset` with `options`, and worker processes if safe."""
        # Any start method but fork imports the user's script again, and only Linux forks safely.
        if self.workers and sys.platform == "linux":
            options |= {"num_workers": self.workers, "multiprocessing_context": "fork"}
        else:
            options.pop("persistent_workers", None)
        # Without its own generator, each pass over the data would draw from the run's.
        pin_memory = self.device.type == "cuda"
        return DataLoader(dataset, pin_memory=pin_memory, generator=torch.Generator(), **options)

    def get_epoch_state(self) -> dict[str, Any]:
        return super().get_epoch_state() | {"sampler": self._sampler.generator.get_state()}

    def load_epoch_state(self, state: Mapping[str, Any]) -> None:
        super().load_epoch_state(state)
        self._sampler.generator.set_state(state["sampler"])

    def _unpack_minibatch(self) -> None:
        self.mbatch = [copy_to_device(field, self.device) for field in self.mbatch]

    def _build_loader(
        self, dataset: Any, group: str, batches: Any, cache: ImageCache
    ) -> Iterable[Any]:
        source = get_dataset_source(dataset)
        if source is not None and source.group == group:
            return ImageLoader(
                source.samples, source.pipeline, batches, cache, self.workers or None
            )
        return self.build_torch_loader(
            SeededDataset(dataset) if group == "train" else dataset,
            batch_sampler=batches,
            collate_fn=dataset.collate_fn,
            persistent_workers=group == "train",
        )
