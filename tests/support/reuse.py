"""These patches spare the engines in the tests' own process from loading tokenizers and kernels again.

Servers and commands run in processes of their own, and load both as a user's do.
"""

import hashlib
import shutil

from warmstate.backends.cpu.runtime.compiler import Compiler
from warmstate.frontend import tokenizer
from warmstate.system.locks import locked_folder

TOKENIZER_FILES = ("tokenizer*", "special_tokens*", "added_tokens*", "chat_template*", "additional_chat_*/*")
UNPATCHED_KERNEL = Compiler.kernel


def reuse_tokenizers(patch):
    load, loaded = tokenizer._from_folder, {}

    def from_folder(folder):
        if not (folder / "tokenizer.json").exists() or (folder / "tokenizer.model").exists():
            return load(folder)  # The model's config then has a say.
        paths = sorted(path for pattern in TOKENIZER_FILES for path in folder.glob(pattern))
        key = tuple((path.name, hashlib.sha1(path.read_bytes()).digest()) for path in paths)
        if key not in loaded:
            loaded[key] = load(folder)
        return loaded[key]

    patch.setattr(tokenizer, "_from_folder", from_folder)


def reuse_kernels(patch, home):
    """Gives every engine the kernels of one compiler in `home`, even if a test has a home of its own."""
    patch.setenv("WARMSTATE_HOME", home)
    shared = Compiler()
    patch.setattr(Compiler, "kernel", lambda _, *arguments: UNPATCHED_KERNEL(shared, *arguments))


def copy_kernels(home):
    """Copies the kernels that have been compiled so far into another home, for the processes that use it."""
    source = Compiler()._folder
    for kernel in source.iterdir():
        with locked_folder(kernel):  # Another pytest worker may be writing it.
            shutil.copytree(kernel, home / "kernels" / source.name / kernel.name)
