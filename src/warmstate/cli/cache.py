"""Inspect, check or shrink a cache folder."""

import argparse
import contextlib
import os
from pathlib import Path

from warmstate.cache.disk.files import FORMAT_VERSION, DamagedFileError, read_file
from warmstate.cache.disk.folder import CacheFolder, default_folder, delete_files
from warmstate.cache.disk.index import DiskIndex
from warmstate.cli.flags import Group
from warmstate.errors import StorageError
from warmstate.system.locks import LOCK_FILE
from warmstate.system.progress import ProgressBar
from warmstate.system.sizes import format_size

UNLIMITED = 1 << 62


def configure(parser: argparse.ArgumentParser) -> None:
    actions = "info describes the folder, verify looks for damage, and prune deletes what is unusable"
    parser.add_argument("action", choices=("info", "verify", "prune"), help=actions)
    parser.add_argument(
        "folder", nargs="?", type=Path, metavar="DIR", help="a --cache-dir (default: the default one)"
    )
    Group(parser, "options")("--cache-disk SIZE", "prune also shrinks the folder to this (default: no limit)")


def run(arguments: argparse.Namespace) -> int:
    root = arguments.folder or default_folder()
    folder = CacheFolder(root, create=not arguments.folder, lock=arguments.action == "prune")
    with contextlib.closing(folder):
        if not folder.files.is_dir() and set(os.listdir(root)) - {LOCK_FILE}:
            raise StorageError(f"{root} is not a cache folder: it has no {folder.files.name}")
        if arguments.action == "verify":
            return _verify(folder)
        if arguments.action == "prune":
            before = sum(size for _, size in folder.listing())
            delete_files(folder.files, _damaged(folder))
            folder.tidy("", UNLIMITED if arguments.cache_disk is None else arguments.cache_disk)
            print(f"freed {format_size(before - sum(size for _, size in folder.listing()))}")
        _info(folder)
    return 0


def _info(folder: CacheFolder) -> None:
    listing = folder.listing()
    print(f"format {FORMAT_VERSION}: {len(listing)} files, {format_size(sum(size for _, size in listing))}")
    for fingerprint in sorted({name.fingerprint for name, _ in listing}):
        own = [(name, size) for name, size in listing if name.fingerprint == fingerprint]
        lengths = [name.length for name, _ in own if name.is_end]
        print(
            f"model {fingerprint}: {len(lengths)} prefixes, the longest of {max(lengths, default=0)} tokens, "
            f"{format_size(sum(size for _, size in own))}"
        )


def _damaged(folder: CacheFolder) -> list[str]:
    damaged = []
    for name, _ in ProgressBar(folder.listing(), desc="checking", unit=" files", delay=1.0):
        try:
            read_file(folder.files / name.path)
        except FileNotFoundError:
            pass  # A running server has just evicted it.
        except (OSError, DamagedFileError) as error:
            print(f"damaged: {name.path}: {error}")
            damaged.append(name.path)
    return damaged


def _verify(folder: CacheFolder) -> int:
    damaged, index = _damaged(folder), DiskIndex("", UNLIMITED, folder.listing())
    incomplete = [end for end in index.ends if index.chain(end) is None]
    for end in incomplete:
        print(f"incomplete: {end.path}: a segment before it is missing")
    print(f"{len(index.ends)} prefixes, {len(damaged)} damaged files, {len(incomplete)} incomplete prefixes")
    return int(bool(damaged or incomplete))
