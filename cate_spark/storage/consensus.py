"""A protocol that lets only one writer's content create a file, on any storage.

Concurrent writers first agree on the content, by rounds of adopt-commit (Gafni, PODC 1998; in the form of Aspnes and
Ellen, SPAA 2011). Their messages, called claims, are files in a folder beside the target. The store need only list
every file that was written before the listing began. Any write can be repeated, so a lost reply does no harm. Anyone
can finish the rounds, so a killed writer leaves no lock.

A local disk gets the same protocol, since its O_EXCL shows an empty file before it is written, and excludes nothing
between machines where the disk is really a mounted object store.
"""

from __future__ import annotations

import hashlib
from contextlib import suppress
from itertools import count
from typing import Protocol

_CLAIMS = ".claims"  # the claims for the file `x` are in the folder `x.claims`


class FolderLike(Protocol):
    """What this module uses of `storage.folder.Folder`. `names` lists the folder, and `remove` deletes it whole."""

    def __truediv__(self, name: str) -> FolderLike: ...
    def has(self, name: str) -> bool: ...
    def names(self) -> list[str]: ...
    def read(self, name: str) -> bytes: ...
    def write(self, name: str, data: bytes) -> None: ...
    def remove(self) -> None: ...


def create(folder: FolderLike, name: str, data: bytes) -> bool:
    """Creates the file unless another writer does, and returns whether the file ends up holding this data."""
    if not folder.has(name):
        claims, own = folder / f"{name}{_CLAIMS}", hashlib.sha256(data).hexdigest()[:32]
        claims.write(f"content-{own}", data)
        _finish(folder, name, own)
    return folder.read(name) == data


def is_begun(folder: FolderLike, name: str) -> bool:
    """Returns whether the file exists, or `finish_all` would create it."""
    return bool(_listed(folder / f"{name}{_CLAIMS}", "content-")) or folder.has(name)


def finish_all(folder: FolderLike) -> None:
    """Completes the creation of each file in the folder whose writers were killed, and removes leftover claims."""
    for claims in (name for name in folder.names() if name.endswith(_CLAIMS)):
        if contents := _listed(folder / claims, "content-"):
            _finish(folder, claims.removesuffix(_CLAIMS), min(contents))
        elif folder.has(claims.removesuffix(_CLAIMS)):
            (folder / claims).remove()


def _finish(folder: FolderLike, name: str, content: str) -> None:
    """Proposes the digest `content`, writes the file with whichever content is agreed, and removes the claims."""
    claims = folder / f"{name}{_CLAIMS}"
    # Claims are removed only after the file exists. So if the file is still absent, `_agree` has missed no claim.
    with suppress(FileNotFoundError):
        if not folder.has(name):
            data = claims.read(f"content-{_agree(claims, content)}")
            if not folder.has(name):
                folder.write(name, data)
    if folder.has(name):
        claims.remove()


def _agree(claims: FolderLike, content: str) -> str:
    """Returns the digest of the content on which all writers agree, starting from this writer's `content`.

    If a writer sees no rival content in a round, its content was proposed before any rival looked, so all adopt it.
    """
    for number in count():
        claims.write(f"{number}-wanted-{content}", b"")
        if proposed := _listed(claims, f"{number}-proposed-"):
            content = min(proposed)
        else:
            claims.write(f"{number}-proposed-{content}", b"")
        if _listed(claims, f"{number}-wanted-") == {content}:
            break
    return content


def _listed(claims: FolderLike, prefix: str) -> set[str]:
    """Returns the rest of each name that starts with this prefix."""
    return {name.removeprefix(prefix) for name in claims.names() if name.startswith(prefix)}
