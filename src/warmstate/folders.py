"""Where derived files are kept between runs."""

import os
from pathlib import Path


def derived_folder(name: str) -> Path:
    """All of it can be rebuilt, so it is safe to delete."""
    if home := os.environ.get("WARMSTATE_HOME"):
        return Path(home) / name
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "warmstate" / name
