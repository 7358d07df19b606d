"""Spares the many engines in the tests' own process from loading the same tokenizer and kernels again.

Servers and commands run in processes of their own, and load both as a user's do.
"""

import hashlib
from pathlib import Path

from warmstate.backends.cpu.runtime.compiler import Compiler
from warmstate.frontend import tokenizer

TOKENIZER_FILES = ("tokenizer*", "special_tokens*", "added_tokens*", "chat_template*", "additional_chat_*/*")


def reuse_tokenizers(patch):
    load, loaded = tokenizer._from_folder, {}

    def from_folder(folder):
        if not (folder / "tokenizer.json").exists() or (folder / "tokenizer.model").exists():
            return load(folder)  # then the model's config has a say
        paths = sorted(path for pattern in TOKENIZER_FILES for path in folder.glob(pattern))
        key = tuple((path.name, hashlib.sha1(path.read_bytes()).digest()) for path in paths)
        if key not in loaded:
            loaded[key] = load(folder)
        return loaded[key]

    patch.setattr(tokenizer, "_from_folder", from_folder)


def reuse_kernels(patch, home):
    """Only those in `home`. A test that damages or counts kernel files has a home of its own."""
    load, loaded = Compiler.kernel, {}

    def kernel(compiler, source, variant=""):
        if not compiler._folder.is_relative_to(Path(home)):
            return load(compiler, source, variant)
        if (source, variant) not in loaded:
            loaded[source, variant] = load(compiler, source, variant)
        return loaded[source, variant]

    patch.setattr(Compiler, "kernel", kernel)
