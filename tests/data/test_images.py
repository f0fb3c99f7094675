import numpy as np
import pytest
from PIL import Image

from cl_prompts import UserError
from cl_prompts.data.images import read_image

RAMP = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)
GREY = np.stack([RAMP] * 3, axis=-1)


@pytest.mark.parametrize(
    ("mode", "image_format"),
    [("L", "PNG"), ("P", "GIF"), ("RGBA", "PNG"), ("LA", "PNG"), ("CMYK", "TIFF"), ("RGB", "BMP")],
)
def test_decoding_is_independent_of_mode_format_and_suffix(tmp_path, mode, image_format):
    Image.fromarray(RAMP).convert(mode).save(tmp_path / "image.jpg", image_format)
    assert np.array_equal(read_image(tmp_path / "image.jpg"), GREY)


def test_sixteen_bits_are_scaled_and_not_clipped(tmp_path):
    Image.fromarray(RAMP.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    assert np.array_equal(read_image(tmp_path / "deep.png"), GREY)


def test_exif_orientation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # EXIF orientation: rotate clockwise to display
    Image.fromarray(np.rot90(GREY)).save(tmp_path / "rotated.png", exif=exif)
    assert np.array_equal(read_image(tmp_path / "rotated.png"), GREY)


def test_transparent_pixels_are_white(tmp_path):
    Image.new("RGBA", (1, 1), (9, 9, 9, 0)).save(tmp_path / "logo.png")
    assert read_image(tmp_path / "logo.png").getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
@pytest.mark.parametrize("fraction", [0, 0.02, 0.7])
@pytest.mark.parametrize("min_side", [None, 1])
def test_truncated_image_error_names_the_file(tmp_path, suffix, fraction, min_side):
    path = tmp_path / f"cut{suffix}"
    Image.fromarray(np.random.RandomState(0).randint(0, 256, (64, 64, 3), np.uint8)).save(path)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(UserError, match=f"Cannot read the image {path}"):
        read_image(path, min_side=min_side)
