"""GGUF files. Each is described once, in a derived folder that looks like a transformers one."""

import hashlib
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from warmstate.errors import ModelError
from warmstate.folders import derived_folder
from warmstate.models.locate import SPLIT_PART
from warmstate.models.source import file_identity


def gguf_parts(path: Path) -> list[Path]:
    split = SPLIT_PART.search(path.name)
    if split is None:
        return [path]
    stem, count = path.name[: split.start()], int(split[2])
    parts = [path.with_name(f"{stem}-{number:05}-of-{count:05}.gguf") for number in range(1, count + 1)]
    if missing := [part for part in parts if not part.exists()]:
        raise ModelError(f"a part of the split GGUF file is missing: {missing[0]}")
    return parts


def model_folder(path: Path) -> Path:
    """`path` itself if it is a folder."""
    if path.is_dir():
        return path
    parts = gguf_parts(path)
    describers = [source.read_bytes() for source in sorted(Path(__file__).parent.glob("*.py"))]
    name = hashlib.sha256(repr((describers, [file_identity(part) for part in parts])).encode()).hexdigest()[
        :32
    ]
    folder = derived_folder("gguf") / name
    if folder.is_dir():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=folder.parent))
    except OSError:
        folder = draft = Path(tempfile.mkdtemp(prefix="warmstate-"))
    # In a process of its own: the gguf reader takes hundreds of megabytes for a large vocabulary.
    command = [sys.executable, "-m", "warmstate.models.gguf.describe", str(draft), *map(str, parts)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        shutil.rmtree(draft)
        raise ModelError((result.stderr.strip().splitlines() or [f"cannot read {path}"])[-1])
    try:
        draft.rename(folder)
    except OSError:  # another process was quicker
        shutil.rmtree(draft)
    return folder
