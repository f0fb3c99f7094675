import shutil
from itertools import count

import pytest

import cl_prompts
from cl_prompts.laws.synthetic_images import write_synthetic_images


def _create_update_writer(root):
    update_indices = count()

    def write_update(**image_counts):
        update_index = next(update_indices)
        directory = root / f"update-{update_index}"
        for colour_index, (colour, image_count) in enumerate(image_counts.items()):
            seed = 100 * (update_index + 1) + colour_index
            write_synthetic_images(directory, image_count, [colour], seed=seed)
        return directory

    return write_update


@pytest.fixture
def write_update(tmp_path):
    """A function that writes new images, by the count of each colour, to `update-N`."""
    return _create_update_writer(tmp_path)


@pytest.fixture(scope="session")
def model_template(backbone, tmp_path_factory):
    root = tmp_path_factory.mktemp("template")
    images = _create_update_writer(root)(red=10, blue=10)
    settings = {"backbone": backbone, "batch_size": 4, "precision": "fp32"}
    cl_prompts.learn(root / "model", images, **settings)
    return root / "model"


@pytest.fixture
def model_directory(model_template, write_update, tmp_path):
    """A model that has learned the blue and red images in `update-0`."""
    write_update(red=10, blue=10)
    return shutil.copytree(model_template, tmp_path / "model")
