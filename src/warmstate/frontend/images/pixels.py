"""This module decodes an image file into the upright RGB pixels that a viewer would show."""

import contextlib
import io
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from warmstate.errors import first_line
from warmstate.frontend.cancellation import check_cancelled
from warmstate.system.sizes import format_size

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")  # Pillow knows many more, and one of them runs a program.
MAX_PIXELS = 1 << 26
MAX_ASPECT = 200
MAX_DECODER_BYTES = 512 << 20
STRIP_PIXELS = 1 << 18
TOO_LARGE = f"the image has more than {MAX_PIXELS:,} pixels"
# These turn a picture upright, by its EXIF orientation.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class BadImageError(Exception):
    """The file is damaged, too large or in a format that is not supported."""


class Picture:
    """A picture keeps a decoded image as stored, and converts it in strips so as never to hold it twice."""

    def __init__(self, stored: Image.Image) -> None:
        stored.load()
        self._stored = stored
        self._orientation = 1
        with contextlib.suppress(Exception):  # Viewers ignore damaged EXIF too.
            if (orientation := stored.getexif().get(ExifTags.Base.Orientation)) in TURNS:
                self._orientation = orientation
        self._is_sideways = self._orientation >= 5
        self.size = self.width, self.height = stored.size[::-1] if self._is_sideways else stored.size
        self._rows(0, 1)  # An image that cannot be converted fails here, and not later.

    def strips(self) -> Iterator[tuple[int, Image.Image]]:
        """Yields upright RGB strips from the top down, each with the number of its first row."""
        step = max(1, STRIP_PIXELS // self.width)
        for top in range(0, self.height, step):
            check_cancelled()
            yield top, self._rows(top, min(top + step, self.height))

    def _rows(self, start: int, stop: int) -> Image.Image:
        if self._orientation in (3, 4, 7, 8):  # These store the top rows last.
            start, stop = self.height - stop, self.height - start
        box = (start, 0, stop, self.width) if self._is_sideways else (0, start, self.width, stop)
        strip = _on_white(self._stored.crop(box))
        return strip.transpose(TURNS[self._orientation]) if self._orientation in TURNS else strip


def size_of(file: bytes) -> tuple[int, int]:
    """Returns the stored height and width, and reads only the header."""
    with _decoding():
        picture = _open(file)
    return picture.height, picture.width


def decode(file: bytes) -> Picture:
    """Decodes an image, or the first frame of an animation."""
    with _decoding():
        return Picture(_open(file))


def scale(picture: Picture, height: int, width: int) -> Image.Image:
    """Scales one colour at a time, which gives the same pixels as all three in a quarter of the memory."""
    whole, scaled = Image.new("L", picture.size), []
    for colour in "RGB":
        for top, strip in picture.strips():
            whole.paste(strip.getchannel(colour), (0, top))
        scaled.append(whole.resize((width, height), Image.Resampling.BICUBIC))
    return Image.merge("RGB", scaled)


def as_file(own: Image.Image) -> bytes:
    """Saves a Python caller's image as a viewer would show it, and leaves that image unchanged."""
    file = io.BytesIO()
    with _decoding():
        _check_size(own)
        picture = Picture(own)
        scale(picture, picture.height, picture.width).save(file, "BMP")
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
    except Exception as error:  # Pillow raises many classes of error for a bad file.
        raise BadImageError(f"the image is damaged: {first_line(error)}") from error


def _open(file: bytes) -> Image.Image:
    picture = Image.open(io.BytesIO(file), formats=FORMATS)
    _check_size(picture)
    if (needed := _decoder_bytes(picture, file)) > MAX_DECODER_BYTES:
        raise BadImageError(
            f"decoding this {picture.format} image of {picture.width} x {picture.height} would take "
            f"{format_size(needed)}, and the limit is {format_size(MAX_DECODER_BYTES)}: "
            "scale it down, or save it as PNG or baseline JPEG"
        )
    return picture


def _check_size(picture: Image.Image) -> None:
    size = f"{picture.width} x {picture.height}"
    if picture.width * picture.height > MAX_PIXELS:
        raise BadImageError(f"{TOO_LARGE}: {size}")
    if not 0 < max(picture.size) <= MAX_ASPECT * min(picture.size):
        raise BadImageError(f"one side of an image may be at most {MAX_ASPECT} times the other, not {size}")


def _decoder_bytes(stored: Image.Image, file: bytes) -> int:
    """Returns the most memory that Pillow holds while it decodes a file."""
    per_pixel = 4.0
    if stored.format == "WEBP":
        per_pixel = 16  # The decoder holds two canvases and a copy of one beside the picture.
    elif isinstance(stored, JpegImageFile) and _comes_in_scans(stored, file):
        samples = [across * down for _, across, down, _ in stored.layer]
        per_pixel += 2 * sum(samples) / max(samples)  # All coefficients are kept until the last scan.
    return int(per_pixel * stored.width * stored.height)


def _comes_in_scans(stored: JpegImageFile, file: bytes) -> bool:
    """Says whether the file is progressive, or has a scan that leaves out a colour component."""
    partial_scans = (bytes([0xFF, 0xDA, 0, 6 + 2 * count, count]) for count in range(1, stored.layers))
    return "progressive" in stored.info or any(header in file for header in partial_scans)


def _on_white(strip: Image.Image) -> Image.Image:
    if strip.mode.startswith("I;16"):
        strip = _to_8_bits(strip)
    if strip.has_transparency_data:
        strip = Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip.convert("RGBA"))
    return strip if strip.mode == "RGB" else strip.convert("RGB")


def _to_8_bits(picture: Image.Image) -> Image.Image:
    """Scales 16-bit grey down. Pillow's own conversion clips, which leaves nearly everything white."""
    values = np.asarray(picture)
    grey = (values >> 8).astype(np.uint8)
    if (transparent := picture.info.get("transparency")) is not None:
        grey[values == transparent] = 255
    return Image.fromarray(grey)
