"""The models of one server keep a cache folder within one limit, beside what earlier runs have left."""

import math

from warmstate.cache.disk.budget import WriteBudget
from warmstate.cache.disk.folder import CacheFolder
from warmstate.cache.disk.names import FileKind, FileName
from warmstate.cache.disk.shares import SharedFolder

MIB = 1 << 20


def test_an_unserved_models_entries_go_only_when_the_open_shares_need_the_room(tmp_path):
    folder = SharedFolder(CacheFolder(tmp_path), math.inf)

    def write(fingerprint):
        path = folder.folder.files / FileName(fingerprint, FileKind.END, 20, bytes(16), b"d" * 16).path
        path.parent.mkdir()
        path.write_bytes(bytes(MIB))
        return path

    old, own = write("0" * 32), write("a" * 32)
    first, twin = (folder.add_share(name, 2 * MIB, WriteBudget.of(None)) for name in ("first", "twin"))
    indexes = [folder.open(share, "a" * 32, None) for share in (first, twin)]
    assert [len(index.ends) for index in indexes] == [1, 0] and first.subfolder != twin.subfolder
    assert old.exists() and not folder.is_over_limit(2 * MIB) and folder.is_over_limit(3 * MIB)
    folder.trim(3 * MIB)
    assert own.exists() and not old.exists() and not folder.is_over_limit(3 * MIB)
