"""An odd image file gives the pixels that a viewer shows, and a bad one gives a clear error."""

import base64
import io
import random
import struct
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.support.costly import claiming
from tests.support.weights.vision_model import base64_of, data_url, file_of, picture
from warmstate import RequestError
from warmstate.frontend.images import pixels
from warmstate.frontend.images.parts import ImagePart
from warmstate.models.image_size import MIN_TOKENS, Sizing

PICTURE = picture(48, 32)
WHITE = (255, 255, 255)


def decoded(file):
    return np.concatenate([strip for _, strip in pixels.decode(file).strips()]).astype(int)


def shown(image, kind="PNG", **options):
    return decoded(file_of(image, kind, **options))


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_exif_turns_an_image_upright(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    assert np.array_equal(shown(PICTURE, kind, exif=exif), np.rot90(shown(PICTURE, kind), -1))
    assert shown(PICTURE, kind, exif=b"Exif\0\0damaged").shape == (32, 48, 3)


@pytest.mark.parametrize("orientation", range(10))
def test_strips_give_the_pixels_that_pillow_gives_for_the_whole_image(orientation, monkeypatch):
    monkeypatch.setattr(pixels, "STRIP_PIXELS", 500)
    exif = Image.Exif()
    exif[0x0112] = orientation
    for mode, size in [("RGBA", (70, 45)), ("LA", (45, 70)), ("P", (6, 900)), ("RGB", (900, 6))]:
        stored = Image.frombytes("RGBA", size, random.randbytes(4 * size[0] * size[1])).convert(mode)
        file = file_of(stored, exif=exif)
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGBA")
        whole = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")
        assert np.array_equal(decoded(file), whole)
        for height, width in [(32, 32), (96, 64), (whole.height // 2, whole.width // 3), whole.size[::-1]]:
            expected = whole.resize((width, height), Image.Resampling.BICUBIC)
            assert np.array_equal(pixels.scale(pixels.decode(file), height, width), expected)


MEASURE_PEAK = """
import re, sys
from warmstate.frontend.images import pixels
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
file = sys.stdin.buffer.read()
before = peak()
pixels.scale(pixels.decode(file), 256, 256)
print(peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        ("PNG", "RGBA", {"compress_level": 1}),
        ("PNG", "I;16", {"compress_level": 1, "transparency": 1}),
        ("GIF", "P", {"transparency": 0}),
        ("JPEG", "CMYK", {}),
        ("JPEG", "CMYK", {"progressive": True}),
        ("WEBP", "RGBA", {"lossless": True, "method": 0}),
    ],
)
@pytest.mark.slow
def test_decoding_takes_little_more_memory_than_the_header_promises(kind, mode, options):
    exif, side = Image.Exif(), 3000
    exif[0x0112] = 6
    file = file_of(Image.new(mode, (side, side)), kind, exif=exif, **options)
    peak = int(subprocess.check_output([sys.executable, "-c", MEASURE_PEAK], input=file))
    assert peak < pixels._decoder_bytes(Image.open(io.BytesIO(file)), file) + 2.5 * side**2


def test_a_file_whose_decoder_needs_too_much_is_refused_by_its_header():
    def jpeg(mode, **options):
        file = file_of(Image.new(mode, (99, 77)), "JPEG", **options)
        return file.replace(struct.pack(">HH", 77, 99), struct.pack(">HH", 8192, 8192))

    webp = file_of(PICTURE, "WEBP")
    one_component_first = jpeg("RGB", subsampling=0).replace(b"\xff\xda\0\x0c\3", b"\xff\xda\0\x08\1")
    for file in [
        webp[:26] + struct.pack("<HH", 8192, 8192) + webp[30:],
        jpeg("CMYK", progressive=True),
        one_component_first,
    ]:
        with pytest.raises(pixels.BadImageError, match="the limit is 512 MiB"):
            pixels.size_of(file)
    for file in [claiming(8192, 8192), jpeg("CMYK"), jpeg("RGB", progressive=True)]:
        assert pixels.size_of(file) == (8192, 8192)


def test_a_programs_own_picture_is_turned_too_and_left_as_it_is():
    own, exif = PICTURE.copy(), Image.Exif()
    exif[0x0112] = 8
    own.info["exif"] = exif.tobytes()
    assert np.array_equal(decoded(pixels.as_file(own)), np.rot90(np.asarray(PICTURE)))
    assert own.size == PICTURE.size


def test_what_is_transparent_is_white():
    assert (shown(Image.new("RGBA", (4, 4), (9, 9, 9, 0))) == WHITE).all()
    assert (shown(Image.new("LA", (4, 4), (0, 128))) == 127).all()
    assert (shown(Image.new("RGB", (4, 4), (1, 2, 3)), transparency=(1, 2, 3)) == WHITE).all()
    for kind in ("PNG", "GIF"):
        assert (shown(Image.new("P", (4, 4), 0), kind, transparency=0) == WHITE).all()


def test_other_colour_modes_and_animations():
    grey = np.asarray(PICTURE.convert("L"))
    assert np.array_equal(shown(Image.fromarray(grey.astype(np.uint16) * 257))[..., 1], grey)
    assert np.abs(shown(PICTURE.convert("CMYK"), "JPEG", quality=100) - PICTURE).max() < 8
    for mode in ("P", "1"):
        assert np.array_equal(shown(PICTURE.convert(mode)), PICTURE.convert(mode).convert("RGB"))
    red, blue = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    for kind in ("GIF", "PNG", "WEBP"):
        assert (shown(red, kind, save_all=True, append_images=[blue], lossless=True) == (255, 0, 0)).all()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (b"", "not an image"),
        (file_of(PICTURE, "TIFF"), "not an image in one of PNG"),
        (claiming(9000, 9000), "more than 67,108,864 pixels"),
        (claiming(12000, 12000), "more than 67,108,864 pixels"),
        (claiming(60000, 60000), "more than 67,108,864 pixels"),
        (claiming(1, 201), "200 times"),
    ],
    ids=["empty", "tiff", "large", "larger", "bomb", "thin"],
)
def test_what_the_header_refuses(file, cause):
    with pytest.raises(pixels.BadImageError, match=cause):
        pixels.size_of(file)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", pixels.FORMATS)
def test_a_damaged_file_is_decoded_or_refused(kind):
    file = file_of(PICTURE, kind)
    with pytest.raises(pixels.BadImageError):
        pixels.decode(file[: len(file) // 2])
    for _ in range(60):
        damaged = bytearray(file)
        damaged[random.randrange(100)] = random.randrange(256)
        try:
            assert decoded(bytes(damaged)).shape[2] == 3
        except pixels.BadImageError as error:
            assert "image" in str(error)


def test_base64_as_clients_write_it():
    file = file_of(PICTURE)
    for part in [
        {"image_url": {"url": " DATA:image/jpeg;charset=utf-8;BASE64," + base64.encodebytes(file).decode()}},
        {"source": {"type": "base64", "data": base64.urlsafe_b64encode(file).decode().rstrip("=")}},
        {"source": {"type": "base64", "data": data_url(file)}},
        {"source": {"type": "url", "url": data_url(file)}},
        {"data": base64_of(file), "mimeType": "image/gif"},
        {"image_url": data_url(file), "file_id": None},
    ]:
        assert ImagePart(part, "here").file == file


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ({"image_url": {"url": "https://example.com/a.png"}}, "URLs"),
        ({"source": {"type": "url", "url": "file:///a.png"}}, "URLs"),
        ({"image": __file__}, "paths"),
        ({"source": {"type": "file", "file_id": "abcd"}}, "file ids"),
        ({"image_url": 3}, "inline"),
        ({"image_url": {}}, "holds no image"),
        ({"data": "a?b=é"}, "not valid base64"),
    ],
)
def test_what_is_not_inline_is_refused(part, cause):
    with pytest.raises(RequestError, match=f"^here: .*{cause}"):
        _ = ImagePart(part, "here").file


def test_sizes_are_those_of_transformers_and_never_too_few_tokens():
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    for _ in range(3000):
        height = int(2 ** random.uniform(0, 13))
        width = max(1, int(height * 100 ** random.uniform(-1, 1)))
        sizing = Sizing(32, random.choice([1, 3136, 65536]), 1 << 24).at_most(random.choice([16, 300, 4096]))
        rows, columns = sizing.grid(height, width)
        assert (32 * rows, 32 * columns) == smart_resize(
            height, width, 32, sizing.min_pixels, sizing.max_pixels
        )
        assert rows * columns >= MIN_TOKENS and sizing.grid(width, height) == (columns, rows)
