"""This module reads a model card's tags, which llama.cpp's converter copies into `general.tags`."""

from pathlib import Path

from warmstate.models.formats.gguf import Strings, read_gguf

CARD = "README.md"


def read_tags(model: Path) -> list[str]:
    """Returns the tags of a model folder or a GGUF file. A card that is absent or unreadable has none."""
    if not model.is_dir():
        stored = read_gguf(model)[0].get("general.tags")
        return list(stored) if isinstance(stored, Strings) else []
    from huggingface_hub import metadata_load  # The hub's client is slow to import.

    try:
        tags = (metadata_load(model / CARD) or {}).get("tags")
    except Exception:  # YAML has error classes of its own.
        return []
    return [str(tag) for tag in (tags if isinstance(tags, list) else [tags]) if tag]
