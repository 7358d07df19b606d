"""Reads a conversation's images, and makes room for them in its prompt.

In the rendered text each image is three tags. The middle one is then widened to the image's tokens.
"""

import hashlib
import threading
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from warmstate.cache.tokens import Ids, as_ids
from warmstate.chat.image_parts import IMAGE_TAGS, ImagePart
from warmstate.chat.messages import Conversation
from warmstate.chat.prompts import Prompt
from warmstate.chat.tokenizer import Tokenizer
from warmstate.errors import ContextLengthError, RequestError
from warmstate.images import pixels
from warmstate.images.placed import NO_IMAGES, Image, PlacedImage, PromptImages
from warmstate.images.sizing import Sight

MAX_IMAGES = 600
REMEMBERED_FILES = 8192
DIGEST_BYTES = 16
MIN_TEXT_BEFORE = 16  # tokens; fewer are not worth a checkpoint


class ImagePrompts:
    """Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, sight: Sight | None, max_tokens: int) -> None:
        by_text = {text: token for token, text in tokenizer.tags.items()}
        self._tags = [by_text[tag] for tag in IMAGE_TAGS if tag in by_text]
        self.sight = sight if len(self._tags) == len(IMAGE_TAGS) else None
        self._max_tokens = max_tokens
        # By salt too, or the time that a request takes would tell what others have sent.
        self._seen: OrderedDict[tuple[str, bytes], Image] = OrderedDict()
        self._lock = threading.Lock()

    def needs_decoding(self, chat: Conversation, salt: str) -> bool:
        return any(self._recall(part, salt) is None for part in self._parts(chat))

    def extra_tokens(self, chat: Conversation) -> int:
        """Beyond those of the rendered text. Only headers are read."""
        return sum(self._tokens(part) - 1 for part in self._parts(chat))

    def widen(self, tokens: list[int], chat: Conversation, limit: int) -> list[int]:
        """The rendered text's tokens, with each image's at its full length. Only headers are read."""
        widths = [self._tokens(part) for part in self._parts(chat)]
        if not widths:
            return tokens
        if sum(widths) - len(widths) > limit:
            raise ContextLengthError(f"the images take more than {limit:,} tokens", "messages")
        repeats = np.ones(len(tokens), np.intp)
        repeats[self._find(as_ids(tokens), len(widths))] = widths
        widened: list[int] = np.repeat(tokens, repeats).tolist()
        return widened

    def read(self, chat: Conversation, salt: str) -> list[Image]:
        """Every limit is checked before any image is decoded."""
        known = [(part, self._recall(part, salt)) for part in self._parts(chat)]
        tokens = sum(image.tokens if image else self._tokens(part) for part, image in known)
        if tokens >= self._max_tokens:
            raise ContextLengthError(
                f"the prompt is too long: its images alone take {tokens} tokens, "
                f"and the context holds {self._max_tokens}",
                "messages",
            )
        return [image or self._recall(part, salt) or self._decode(part, salt) for part, image in known]

    def place(
        self, prompt: Prompt, chat: Conversation, images: Sequence[Image]
    ) -> tuple[Prompt, PromptImages]:
        """`prompt` is that of the rendered text."""
        if not images:
            return prompt, NO_IMAGES
        opening, middle, _ = self._tags
        found = self._find(prompt.tokens, len(images))
        added = list(accumulate((image.tokens - 1 for image in images), initial=0))

        def moved(position: int) -> int:
            return position + added[bisect_left(found, position)]

        widths = np.ones(len(prompt.tokens), np.intp)
        widths[found] = [image.tokens for image in images]
        tokens = np.repeat(prompt.tokens, widths)
        placed: list[PlacedImage] = []
        for at, image in zip(found, images, strict=True):
            start = moved(at)
            position = placed[-1].next_position + start - placed[-1].stop if placed else start
            placed.append(PlacedImage(image, start, position))
            tokens[start - 1 : placed[-1].stop] = image.placeholders()

        layout = prompt.layout
        layout = replace(
            layout,
            message_starts=_with_image_bounds(list(map(moved, layout.message_starts)), placed, chat),
            system_end=layout.system_end and moved(layout.system_end),
            next_turn=layout.next_turn and moved(layout.next_turn),
            keep=tuple(keep._replace(length=moved(keep.length)) for keep in layout.keep),
        )
        messages = tuple((moved(start), role, number) for start, role, number in prompt.messages)
        prompt = replace(
            prompt,
            tokens=tokens,
            layout=layout,
            messages=messages,
            boilerplate=moved(prompt.boilerplate),
            tools=range(moved(prompt.tools.start), moved(prompt.tools.stop)),
        )
        return prompt, PromptImages(tuple(placed), opening, middle)

    def _find(self, tokens: Ids, count: int) -> list[int]:
        opening, middle, _ = self._tags
        found: list[int] = np.flatnonzero(tokens == middle).tolist()
        if len(found) != count or any(tokens[at - 1] != opening for at in found):
            raise RequestError("the chat template does not keep each image in its place", "messages")
        return found

    def _parts(self, chat: Conversation) -> list[ImagePart]:
        parts = [part for message in chat.messages for _, part in message.images]
        if parts and self.sight is None:
            raise parts[0].refusal(", only text, since no vision tower is loaded")
        if len(parts) > MAX_IMAGES:
            raise RequestError(
                f"a request may hold at most {MAX_IMAGES} images, not {len(parts)}", "messages"
            )
        return parts

    def _tokens(self, part: ImagePart) -> int:
        """Turning an image upright does not change their number."""
        assert self.sight is not None
        try:
            rows, columns = self.sight.sizing.grid(*pixels.size_of(part.file))
        except pixels.BadImageError as error:
            raise part.error(str(error)) from error
        return rows * columns

    def _recall(self, part: ImagePart, salt: str) -> Image | None:
        key = (salt, part.file_digest)
        with self._lock:
            if key not in self._seen:
                return None
            self._seen.move_to_end(key)
            return replace(self._seen[key], file=part.file)

    def _decode(self, part: ImagePart, salt: str) -> Image:
        assert self.sight is not None
        try:
            picture = pixels.decode(part.file)
        except pixels.BadImageError as error:
            raise part.error(str(error)) from error
        side = self.sight.sizing.token_side
        rows, columns = self.sight.sizing.grid(picture.height, picture.width)
        digest = hashlib.sha256(ascii((self.sight.fingerprint, salt, picture.size, rows, columns)).encode())
        digest.update(picture.tobytes())
        digest.update(pixels.scale(picture, rows * side, columns * side).tobytes())  # Pillow's may change
        image = Image(digest.digest()[:DIGEST_BYTES], rows, columns, file=b"")
        with self._lock:
            self._seen[salt, part.file_digest] = image
            if len(self._seen) > REMEMBERED_FILES:
                self._seen.popitem(last=False)
        return replace(image, file=part.file)


def _with_image_bounds(starts: list[int], placed: list[PlacedImage], chat: Conversation) -> tuple[int, ...]:
    """Prompts also part inside a message: with another question about an image, or another image."""
    is_followed = [
        offset + 1 < len(message.content) for message in chat.messages for offset, _ in message.images
    ]
    bounds = sorted(
        [*starts, *(each.stop + 1 for each, more in zip(placed, is_followed, strict=True) if more)]
    )
    openings = []
    for each in placed:
        index = bisect_left(bounds, each.start)
        if each.start - 1 - (bounds[index - 1] if index else 0) >= MIN_TEXT_BEFORE:
            openings.append(each.start - 1)
    return tuple(sorted(bounds + openings))
