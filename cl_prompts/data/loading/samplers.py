"""Training batches that do not depend on the number of workers or ranks that load them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import BatchSampler, Dataset, Sampler

from cl_prompts.utils.distributed import DistributedContext

SeededIndex = tuple[int, int]  # an item's index, and the seed of its augmentation


class SeededSampler(Sampler[SeededIndex]):
    """Yields each of `size` indices with a new seed every epoch, in a new order if `shuffle`.

    With a smaller `max_count`, an epoch is a new random subset of that size.
    """

    def __init__(self, size: int, shuffle: bool, max_count: int | None = None) -> None:
        self.size, self.count = size, min(size, max_count or size)
        self.shuffle = shuffle
        self.generator = torch.Generator().manual_seed(int(torch.randint(2**62, ())))

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[SeededIndex]:
        # A generator function, as a loader with workers calls `iter` more often than it reads.
        order = torch.randperm(self.size, generator=self.generator)
        seeds = torch.randint(2**62, (self.size,), generator=self.generator)
        indices = order[: self.count].tolist()
        yield from zip(indices if self.shuffle else sorted(indices), seeds.tolist(), strict=False)


@dataclass
class ReplayBatchSampler:
    """Extends each of `batches` by as many distinct indices of `replayed`, or by all of them."""

    batches: BatchSampler
    replayed: range
    generator: torch.Generator

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[list[Any]]:
        for batch in self.batches:
            order = torch.randperm(len(self.replayed), generator=self.generator)[: len(batch)]
            seeds = torch.randint(2**62, order.shape, generator=self.generator)
            indices = (self.replayed[index] for index in order.tolist())
            yield [*batch, *zip(indices, seeds.tolist(), strict=True)]


@dataclass
class ShardedBatchSampler:
    """This rank's shard of each of `batches`. An empty shard gets a placeholder of weight 0."""

    batches: BatchSampler
    distributed: DistributedContext

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[list[Any]]:
        for batch in self.batches:
            yield list(self.distributed.shard_items(batch)) or batch[:1]


class SeededDataset(Dataset[Any]):
    """Loads the item of `dataset` at each `SeededIndex` under that index's seed."""

    def __init__(self, dataset: Dataset[Any]) -> None:
        self.dataset = dataset

    def __getitem__(self, seeded_index: SeededIndex) -> Any:
        index, seed = seeded_index
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return self.dataset[index]
