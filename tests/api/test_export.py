import pytest
import torch
from torch.testing import assert_close

import cl_prompts
from tests.builders import allow_small_tasks, draw_images


@pytest.mark.parametrize(
    ("strategy", "head"),
    [
        ("coda-plus", "lda"),
        ("coda-plus", "linear"),
        ("coda", "ridge"),
        ("l2p", "ncm"),
        ("dualprompt", "aligned"),
        ("vpt-deep", "linear"),
        ("finetune", "lda"),
        ("fecam", "fecam"),
        ("hide-prompt", "centroids"),
    ],
)
def test_module_exports_with_dynamic_batch_size(strategy, head, backbone, write_update):
    settings = {"backbone": backbone, "head": head, "ridge_features": 64, "precision": "fp32"}
    cl_prompts.learn(
        "model",
        write_update(red=5, blue=5),
        strategy=strategy,
        epochs=4,
        **settings | allow_small_tasks(strategy),
    )
    module = cl_prompts.load("model").module
    dynamic_shapes = [{0: torch.export.Dim("batch", max=1024)}]
    exported = torch.export.export(
        module, (draw_images(2),), dynamic_shapes=dynamic_shapes, strict=False
    )
    assert_close(exported.module()(draw_images(5)), module(draw_images(5)))


@pytest.mark.parametrize("strategy", ["coda-plus", "finetune", "maple"])
def test_bf16_model_exports_in_fp32_unless_requested(strategy, backbone, clip, write_update):
    settings = {"backbone": clip if strategy == "maple" else backbone, "precision": "bf16"}
    settings |= {"prompt_depth": 2} if strategy == "maple" else allow_small_tasks(strategy)
    cl_prompts.learn("model", write_update(red=5, blue=5), strategy=strategy, epochs=4, **settings)
    exported = torch.export.export(cl_prompts.load("model").module, (draw_images(2),), strict=False)
    tensors = [*exported.state_dict.values(), *exported.constants.values()]
    assert torch.bfloat16 not in {tensor.dtype for tensor in tensors}
    expected = cl_prompts.load("model", precision="fp32").module(draw_images(2))
    assert_close(exported.module()(draw_images(2)), expected)
    assert cl_prompts.load("model", precision="bf16").module.tower.dtype == torch.bfloat16
