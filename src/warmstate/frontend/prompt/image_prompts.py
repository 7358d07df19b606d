"""This module reads a conversation's images, and makes room for their tokens in its prompt.

A client sends its history again with every turn, so an image there that cannot be read becomes a note.
In the rendered text each image is three tags. The middle one is then widened to the image's tokens.
"""

import contextlib
import hashlib
import sys
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, count, pairwise

import numpy as np

from warmstate.cache.tokens import Ids, as_ids
from warmstate.core.images import NO_IMAGES, Image, PlacedImage, PromptImages
from warmstate.errors import ContextLengthError, RequestError
from warmstate.frontend.cancellation import check_cancelled
from warmstate.frontend.images import pixels
from warmstate.frontend.images.parts import IMAGE_PLACEHOLDER, IMAGE_TAGS, UNREAD_IMAGE, ImagePart
from warmstate.frontend.messages import Conversation, Message
from warmstate.frontend.prompt.builder import Prompt
from warmstate.frontend.salted_cache import SaltedCache
from warmstate.frontend.tokenizer import Tokenizer
from warmstate.models.image_size import VisionConfig

MAX_IMAGES = 600
REMEMBERED_BYTES = 8 << 20
DIGEST_BYTES = 16
MIN_TEXT_BEFORE = 16  # Fewer tokens of text before an image are not worth a checkpoint.


class ImagePrompts:
    """Any thread may call these methods."""

    def __init__(
        self, tokenizer: Tokenizer, vision: VisionConfig | None, max_tokens: int, rejects: bool = False
    ) -> None:
        """`rejects` makes an unreadable image an error in the history too, as it is in the last message."""
        self._rejects = rejects
        by_text = {text: token for token, text in tokenizer.tags.items()}
        self._tags = [by_text[tag] for tag in IMAGE_TAGS if tag in by_text]
        self.vision = vision if len(self._tags) == len(IMAGE_TAGS) else None
        self._max_tokens = max_tokens
        # Each file maps to its image, or to why it is unreadable.
        self._seen: SaltedCache[Image | str] = SaltedCache(REMEMBERED_BYTES)

    def forget(self, salt_prefix: str) -> None:
        self._seen.forget(salt_prefix)

    def needs_decoding(self, chat: Conversation, salt: str) -> bool:
        for part in chat.images()[:MAX_IMAGES] if self.vision else ():
            with contextlib.suppress(RequestError):
                if self._recall(part, salt) is None:
                    return True
        return False

    def with_notes(self, chat: Conversation, salt: str, decode: bool) -> Conversation:
        """Returns the conversation with a note for each image of its history that the model cannot be shown.

        That depends only on the image and those before it, so later turns get the same prompt. Unless
        `decode` is set, damage past a file's header is noticed only if an earlier request has found it.
        """
        if self._rejects:
            return chat
        if self.vision is None:
            return _with_notes(chat, IMAGE_PLACEHOLDER, lambda part: False)
        numbers = count()

        def fits(part: ImagePart) -> bool:
            return next(numbers) < MAX_IMAGES and self._known_tokens(part, salt) < self._max_tokens

        chat = _with_notes(chat, UNREAD_IMAGE, fits)
        if decode:
            self._check_room(chat, salt)
            chat = _with_notes(chat, UNREAD_IMAGE, lambda part: bool(self._image(part, salt)))
        return chat

    def extra_tokens(self, chat: Conversation) -> int:
        """Returns how many tokens the images add to those of the rendered text. Only headers are read."""
        return sum(self._tokens(part) - 1 for part in self._parts(chat))

    def widen(self, tokens: list[int], chat: Conversation, limit: int) -> list[int]:
        """Repeats each image's placeholder token to the image's full length. Only headers are read."""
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
        """Returns the conversation's images. Every limit is checked before any image is decoded."""
        self._check_room(chat, salt)
        return [self._image(part, salt) for part in self._parts(chat)]

    def _check_room(self, chat: Conversation, salt: str) -> None:
        tokens = sum(self._known_tokens(part, salt) for part in self._parts(chat))
        if tokens >= self._max_tokens:
            raise ContextLengthError(
                f"the prompt is too long: its images alone take {tokens} tokens, "
                f"and the context holds {self._max_tokens}",
                "messages",
            )

    def place(
        self, prompt: Prompt, chat: Conversation, images: Sequence[Image]
    ) -> tuple[Prompt, PromptImages]:
        """Widens the placeholder of each image in a rendered prompt, and moves the layout to match."""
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
            paragraphs=tuple(map(moved, layout.paragraphs)),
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
        parts = chat.images()
        if parts and self.vision is None:
            raise parts[0].refusal(", only text, since no vision tower is loaded")
        if len(parts) > MAX_IMAGES:
            message = f"a request may hold at most {MAX_IMAGES} images, not {len(parts)}"
            raise RequestError(message, "messages")
        return parts

    def _tokens(self, part: ImagePart) -> int:
        """Counts an image's tokens from its header. Turning the image upright does not change the count."""
        assert self.vision is not None
        try:
            rows, columns = self.vision.sizing.grid(*pixels.size_of(part.file))
        except pixels.BadImageError as error:
            raise part.error(str(error)) from error
        return rows * columns

    def _known_tokens(self, part: ImagePart, salt: str) -> int:
        image = self._recall(part, salt)
        return image.tokens if image else self._tokens(part)

    def _recall(self, part: ImagePart, salt: str) -> Image | None:
        check_cancelled()
        outcome = self._seen.get(salt, part.file_digest)
        if isinstance(outcome, str):
            raise part.error(outcome)
        return outcome

    def _image(self, part: ImagePart, salt: str) -> Image:
        outcome = self._recall(part, salt) or self._decode(part.file, salt)
        self._seen.put(salt, part.file_digest, outcome, sys.getsizeof(outcome))
        if isinstance(outcome, str):
            raise part.error(outcome)
        return replace(outcome, file=part.file)

    def _decode(self, file: bytes, salt: str) -> Image | str:
        """Returns the image's digest and size without its file, or the reason why it cannot be read."""
        assert self.vision is not None
        try:
            picture = pixels.decode(file)
        except pixels.BadImageError as error:
            return str(error)
        side = self.vision.sizing.token_side
        rows, columns = self.vision.sizing.grid(picture.height, picture.width)
        digest = hashlib.sha256(ascii((self.vision.fingerprint, salt, picture.size, rows, columns)).encode())
        for _, strip in picture.strips():
            digest.update(strip.tobytes())
        # The scaled pixels count too, because another version of Pillow may scale differently.
        digest.update(pixels.scale(picture, rows * side, columns * side).tobytes())
        return Image(digest.digest()[:DIGEST_BYTES], rows, columns, file=b"")


def _with_notes(chat: Conversation, note: str, is_readable: Callable[[ImagePart], bool]) -> Conversation:
    """Replaces unreadable images with a note, except in the user's last message, which can still be mended.

    A user message that answers a call may be the agent's own: many agents put a tool's images there.
    """
    roles = [message.role for message in reversed(chat.messages)]
    follows_result = next((role for role in roles if role in ("assistant", "tool")), None) == "tool"
    history = len(roles) - (roles[:1] == ["user"] and not follows_result)
    noted = [_message_with_notes(m, note, is_readable) if m.images else m for m in chat.messages[:history]]
    return replace(chat, messages=noted + chat.messages[history:])


def _message_with_notes(message: Message, note: str, is_readable: Callable[[ImagePart], bool]) -> Message:
    unread = []
    for offset, part in message.images:
        with contextlib.suppress(RequestError):
            if is_readable(part):
                continue
        unread.append(offset)
    if not unread:
        return message

    def moved(offset: int) -> int:
        return offset + bisect_left(unread, offset) * (len(note) - 1)

    gone = set(unread)
    texts = (message.content[a + 1 : b] for a, b in pairwise([-1, *unread, len(message.content)]))
    return replace(
        message,
        content=note.join(texts),
        keeps=[(moved(offset), seconds) for offset, seconds in message.keeps],
        images=[(moved(offset), part) for offset, part in message.images if offset not in gone],
    )


def _with_image_bounds(starts: list[int], placed: list[PlacedImage], chat: Conversation) -> tuple[int, ...]:
    """Adds boundaries around images, where prompts diverge with another image or another question."""
    is_followed = [offset + 1 < len(each.content) for each in chat.messages for offset, _ in each.images]
    ends = [each.stop + 1 for each, more in zip(placed, is_followed, strict=True) if more]
    bounds = sorted(starts + ends)
    openings = []
    for each in placed:
        index = bisect_left(bounds, each.start)
        if each.start - 1 - (bounds[index - 1] if index else 0) >= MIN_TEXT_BEFORE:
            openings.append(each.start - 1)
    return tuple(sorted(bounds + openings))
