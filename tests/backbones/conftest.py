from functools import partial

import pytest
import torch

from cl_prompts.backbones.kernels.compile import get_compiled_runner


@pytest.fixture
def set_compile_backend(monkeypatch):
    """Trace with Dynamo as usual, but replace Inductor, which is slow, with the given backend."""

    def set_backend(backend):
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))

    get_compiled_runner.cache_clear()
    yield set_backend
    get_compiled_runner.cache_clear()
    torch.compiler.reset()
