import torch.nn.functional as F

from cl_prompts.prompts import GrowingRows, Prompts, Router
from cl_prompts.registry import Method
from cl_prompts.settings import Settings


class SoftmaxRouter(Router):
    def __init__(self, width, temperature):
        super().__init__()
        self.keys = GrowingRows(width)
        self.temperature = temperature

    def grow(self, count):
        self.keys.grow(count)

    def forward(self, query):
        cosines = F.normalize(query, dim=1) @ F.normalize(self.keys(), dim=1).T
        return (cosines / self.temperature).softmax(dim=1).unsqueeze(1)


class SoftmaxPrompts(Prompts):
    def __init__(self, tower, temperature):
        super().__init__(tower)
        for block in range(5):
            router = SoftmaxRouter(tower.width, temperature)
            self.add_pool(router, blocks=[block], length=8, size=10, per_task=True)


class SoftmaxSettings(Settings):
    temperature: float = 0.1


method = Method(prompts=SoftmaxPrompts, settings=SoftmaxSettings)
