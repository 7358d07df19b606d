"""From an image file to the upright RGB pixels that a person would see."""

import contextlib
import io
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from warmstate.errors import first_line

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")  # Pillow has many more, and one of them starts a program
MAX_PIXELS = 1 << 26
MAX_ASPECT = 200
TOO_LARGE = f"the image has more than {MAX_PIXELS:,} pixels"


class BadImageError(Exception):
    pass


def size_of(file: bytes) -> tuple[int, int]:
    """Height and width as stored, from the header alone."""
    with _decoding():
        picture = _open(file)
    return picture.height, picture.width


def decode(file: bytes) -> Image.Image:
    """Of an animation, the first frame."""
    with _decoding():
        return _as_shown(_open(file))


def scale(picture: Image.Image, height: int, width: int) -> Image.Image:
    return picture.resize((width, height), Image.Resampling.BICUBIC)


def as_file(picture: Image.Image) -> bytes:
    """The picture stays as it is."""
    file = io.BytesIO()
    with _decoding():
        _check_size(picture)
        _as_shown(picture.copy()).save(file, "BMP")
    return file.getvalue()


@contextlib.contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except BadImageError:
        raise
    except UnidentifiedImageError:
        raise BadImageError(f"the data is not an image in one of {', '.join(FORMATS)}") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise BadImageError(TOO_LARGE) from None
    except Exception as error:  # Pillow has no one class for a bad file
        raise BadImageError(f"the image is damaged: {first_line(error)}") from error


def _open(file: bytes) -> Image.Image:
    picture = Image.open(io.BytesIO(file), formats=FORMATS)
    _check_size(picture)
    return picture


def _check_size(picture: Image.Image) -> None:
    if picture.width * picture.height > MAX_PIXELS:
        raise BadImageError(f"{TOO_LARGE}: {picture.width} x {picture.height}")
    if not 0 < max(picture.size) <= MAX_ASPECT * min(picture.size):
        raise BadImageError(
            f"one side of an image may be at most {MAX_ASPECT} times the other, "
            f"not {picture.width} x {picture.height}"
        )


def _as_shown(picture: Image.Image) -> Image.Image:
    picture.load()
    with contextlib.suppress(Exception):  # viewers pass over damaged EXIF too
        ImageOps.exif_transpose(picture, in_place=True)
    if picture.mode.startswith("I;16"):
        picture = _to_8_bits(picture)
    if not picture.has_transparency_data:
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    white = Image.new("RGBA", picture.size, "white")
    return Image.alpha_composite(white, picture.convert("RGBA")).convert("RGB")


def _to_8_bits(picture: Image.Image) -> Image.Image:
    """Pillow's own conversion clips, which leaves nearly everything white."""
    values = np.asarray(picture)
    grey = (values >> 8).astype(np.uint8)
    if (transparent := picture.info.get("transparency")) is not None:
        grey[values == transparent] = 255
    return Image.fromarray(grey)
