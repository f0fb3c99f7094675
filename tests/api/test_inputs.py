"""Every kind of input to `predict` gives the logits of the same image in a file."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.functional import pil_to_tensor, to_tensor

import cl_prompts
from cl_prompts import UserError

PIXELS = np.random.default_rng(0).integers(256, size=(20, 27, 4), dtype=np.uint8)


@pytest.fixture(scope="module")
def classifier(model_template):
    return cl_prompts.load(model_template)


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
def test_each_kind_of_input_equals_the_file(mode, classifier):
    Image.fromarray(PIXELS).convert(mode).save("image.png")
    image, lazy_image = Image.open("image.png"), Image.open("image.png")
    array, tensor = np.array(image), pil_to_tensor(image)
    inputs = ["image.png", Path("image.png").read_bytes(), lazy_image, lazy_image, array, tensor]
    inputs += [array / 255, to_tensor(image).requires_grad_(), torch.tensor(array), tensor.numpy()]
    logits = classifier.logits(iter(inputs), batch_size=1)
    assert all(row.equal(logits[0]) for row in logits)
    assert classifier.logits(tensor[None]).equal(logits[:1])
    assert classifier.logits(np.array(["image.png"])).equal(logits[:1])


def test_orientation_and_bit_depth_apply_in_memory(classifier):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(PIXELS[..., :3]).save("rotated.jpg", exif=exif)
    Image.fromarray(deep := PIXELS[..., 0].astype(np.uint16) * 16).save("deep.png")
    classifier = classifier.with_pixel_max(4095)
    upright = np.rot90(np.array(Image.open("rotated.jpg")), -1)
    for name, *arrays in (("rotated.jpg", upright), ("deep.png", deep, PIXELS[..., 0])):
        logits = classifier.logits([name, Path(name).read_bytes(), Image.open(name), *arrays], 1)
        assert all(row.equal(logits[0]) for row in logits)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (b"text", "empty, corrupt"),
        (PIXELS.astype(np.float32), r"floats must be in \[0, 1\]"),
        (torch.full((3, 8, 8), torch.nan), r"floats must be in \[0, 1\]"),
        (PIXELS.astype(np.int64), "dtype is int64"),
        (PIXELS[..., :2], r"shape is \[20, 27, 2\]"),
        (PIXELS[:0], r"shape is \[0, 27, 4\]"),
        (None, "got NoneType"),
    ],
)
def test_invalid_input_is_named_by_its_index(image, message, classifier):
    with pytest.raises(UserError, match=f"at index 1: .*{message}"):
        classifier.predict([PIXELS, image])


@pytest.mark.parametrize("image", [b"bytes", PIXELS, torch.zeros(3, 8, 8), Image.new("L", (8, 8))])
def test_one_image_must_be_in_a_list(image, classifier):
    with pytest.raises(UserError, match="even for one"):
        classifier.predict(image)
