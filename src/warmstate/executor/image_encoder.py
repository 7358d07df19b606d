"""Turns images into embeddings, a little in each step, so that other requests go on meanwhile.

The tower has a backend of its own, so it is no part of the language model's packed weights or fingerprint.
Its own fingerprint goes into each image's digest instead.
"""

import logging
import time
from collections import OrderedDict
from collections.abc import Generator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace

import numpy as np
import xxhash
from numpy.typing import NDArray

from warmstate.backends.matrix import Floats
from warmstate.backends.vision_ops import VisionBackend
from warmstate.core.images import Image, ImageRows
from warmstate.errors import WarmstateError, first_line
from warmstate.executor.daemon_pool import DaemonPool
from warmstate.executor.setup import EMBEDDING_CACHE_BYTES, LARGEST_IMAGES_AT_ONCE
from warmstate.frontend.images import pixels
from warmstate.models.formats.tensors import Tensors
from warmstate.models.layers.vision import VisionTransformer
from warmstate.models.vision_tower import Tower

log = logging.getLogger("warmstate")

MIN_TURN_SECONDS = 0.1
POLL_SECONDS = 0.005


@dataclass
class _Encoding:
    pieces: Generator[None, None, Floats]
    # The image that has had the least time goes next, so a small one does not wait for a large one.
    seconds: float


class ImageEncoder:
    def __init__(self, tower: Tower, backend: VisionBackend) -> None:
        self.backend = backend
        self._tower = tower
        self._tensors = Tensors(tower.places)
        self._network: VisionTransformer | None = None
        self._decoder = DaemonPool(1, "warmstate-images")  # A file can be slow to decode.
        self._decoding: Future[NDArray[np.uint8]] | None = None
        self._under_way: dict[bytes, _Encoding] = {}
        self._done: OrderedDict[bytes, Floats] = OrderedDict()  # The least recently used comes first.
        self._failed: dict[bytes, str] = {}

    def load(self, name: str) -> str:
        """Loads the vision tower, and returns its fingerprint."""
        origin = self._tensors.origin(f"{name} (vision tower)")
        settings = self._tower.config.model_dump_json()
        self._network = VisionTransformer(self._tower.config, self._tensors, self.backend)
        numerics = self.backend.finish_loading(replace(origin, stamp=f"{origin.stamp} {settings}"))
        side = self._tower.sizing.token_side
        for _ in self._network.encode(np.zeros((side, side, 3), np.uint8)):  # This compiles every kernel.
            pass
        return f"{numerics} {xxhash.xxh3_128_hexdigest(self._network.learned_positions.data)} {settings}"

    def embeddings(self, rows: ImageRows) -> Floats:
        if rows.digest in self._failed:
            raise RuntimeError(f"an image could not be encoded: {self._failed[rows.digest]}")
        return self._done[rows.digest][rows.start : rows.stop]

    def work(self, images: Sequence[Image], others_seconds: float) -> tuple[frozenset[bytes], int]:
        """Takes as long as the rest of the step did. Returns which images are ready, and how many are new.

        One that failed counts as ready: the chunk that needs it then fails, as for any other fault.
        """
        wanted = {image.digest: image for image in images}
        for digest in self._under_way.keys() - wanted.keys():
            del self._under_way[digest]
        self._failed = {digest: cause for digest, cause in self._failed.items() if digest in wanted}
        self._begin(wanted)
        earlier = len(self._done)
        deadline = time.perf_counter() + max(MIN_TURN_SECONDS, others_seconds)
        while self._under_way and time.perf_counter() < deadline:
            self._run_piece()
        encoded = len(self._done) - earlier
        self._evict(wanted)
        return frozenset(filter(self._is_ready, wanted)), encoded

    def close(self) -> None:
        self._under_way.clear()
        self._done.clear()
        self._network = None
        self._decoder.shutdown()
        self.backend.close()
        self._tensors.close()

    def _is_ready(self, digest: bytes) -> bool:
        return digest in self._done or digest in self._failed

    def _begin(self, wanted: dict[bytes, Image]) -> None:
        """Starts encoding the wanted images in order, as far as memory allows."""
        if (
            sum(self._done[digest].nbytes for digest in wanted if digest in self._done)
            > EMBEDDING_CACHE_BYTES
        ):
            return  # The language model has to catch up first.
        room = LARGEST_IMAGES_AT_ONCE * self._tower.sizing.max_tokens
        room -= sum(wanted[digest].tokens for digest in self._under_way)
        for digest, image in wanted.items():
            if self._is_ready(digest) or digest in self._under_way:
                continue
            room -= image.tokens
            if room < 0 and self._under_way:
                return
            seconds = min((each.seconds for each in self._under_way.values()), default=0.0)
            self._under_way[digest] = _Encoding(self._encode(image), seconds)

    def _run_piece(self) -> None:
        digest = min(self._under_way, key=lambda each: self._under_way[each].seconds)
        encoding = self._under_way.pop(digest)
        started = time.perf_counter()
        try:
            next(encoding.pieces)
        except StopIteration as end:
            self._done[digest] = end.value
        except WarmstateError:
            raise  # The model's files are at fault, and no request is.
        except Exception as error:
            log.exception("an image could not be encoded")
            self._failed[digest] = first_line(error)
        else:
            encoding.seconds += time.perf_counter() - started
            self._under_way[digest] = encoding

    def _encode(self, image: Image) -> Generator[None, None, Floats]:
        assert self._network is not None
        side = self._tower.sizing.token_side

        def decode() -> NDArray[np.uint8]:
            return np.asarray(
                pixels.scale(pixels.decode(image.file), image.rows * side, image.columns * side)
            )

        # Only one file is decoded at a time.
        while self._decoding and not wait([self._decoding], POLL_SECONDS).done:
            yield
        decoding = self._decoding = self._decoder.submit(decode)
        while not wait([decoding], POLL_SECONDS).done:
            yield
        return (yield from self._network.encode(decoding.result()))

    def _evict(self, wanted: dict[bytes, Image]) -> None:
        for digest in wanted:
            if digest in self._done:
                self._done.move_to_end(digest)
        excess = sum(each.nbytes for each in self._done.values()) - EMBEDDING_CACHE_BYTES if wanted else 0
        while excess > 0 and (oldest := next(iter(self._done))) not in wanted:
            excess -= self._done.pop(oldest).nbytes
