"""This module finds the file in an image part of any protocol. Nothing is ever fetched or opened by name."""

import base64
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from PIL import Image

from warmstate.errors import RequestError
from warmstate.frontend.images.pixels import BadImageError, as_file

IMAGE_PLACEHOLDER = "[An image was here. This model reads only text.]"
UNREAD_IMAGE = (
    "[An image was here, but it could not be read. It may be damaged, too large or one too many, "
    "a link, or not a PNG, JPEG, WebP, GIF or BMP file.]"
)
IMAGE_TAGS = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")
# The vendors' APIs, transformers and MCP keep an image, or the object that holds it, in these fields.
SOURCE_FIELDS = ("image_url", "source", "image", "url", "data", "base64", "file_id", "path")
BASE64_FIELDS = ("data", "base64")
URL_SAFE = bytes.maketrans(b"-_", b"+/")
NOT_INLINE = (
    "an image must be sent inline, as base64 or a data: URL; "
    "other URLs, paths and file ids are not supported, since nothing is fetched"
)

InlineImage = bytes | bytearray | memoryview | Image.Image


@dataclass(frozen=True, eq=False)
class ImagePart:
    """A part stays as the client sent it, and is looked into only if the model has a vision tower."""

    part: Mapping[str, Any] = field(repr=False)
    where: str

    @cached_property
    def file(self) -> bytes:
        """Returns the image file. The stated media type is ignored, because agents often get it wrong."""
        name = ""
        source: Any = self.part
        while isinstance(source, Mapping):
            name = next((each for each in SOURCE_FIELDS if source.get(each) is not None), "")
            source = source.get(name)
        try:
            if isinstance(source, InlineImage):
                return as_file(source) if isinstance(source, Image.Image) else bytes(source)
            if isinstance(source, str) and source.lstrip()[:5].lower() == "data:":
                return _from_base64(source.partition(",")[2])
            if isinstance(source, str) and name in BASE64_FIELDS and "://" not in source:
                return _from_base64(source)
        except BadImageError as error:
            raise self.error(str(error)) from error
        except ValueError as error:
            raise self.error(f"the image is not valid base64 ({error})") from error
        raise self.error("the part holds no image" if source is None else NOT_INLINE)

    @cached_property
    def file_digest(self) -> bytes:
        return hashlib.sha256(self.file).digest()

    def error(self, problem: str) -> RequestError:
        return RequestError(f"{self.where}: {problem}", self.where)

    def refusal(self, why: str) -> RequestError:
        advice = "--images placeholder replaces images with a note"
        return self.error(f"{self.part.get('type')!r} content is not supported{why} ({advice})")


def _from_base64(text: str) -> bytes:
    """Decodes base64 in either alphabet, with or without line breaks and padding."""
    bare = text.encode().translate(URL_SAFE, delete=b" \t\r\n").rstrip(b"=")
    return base64.b64decode(bare + b"=" * (-len(bare) % 4), validate=True)
