"""Writes a file so that it appears whole or not at all, on a disk or in an object store."""

import errno
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO

from stages.io.address import locate, scheme_of, store_errors


@contextmanager
def atomic_write(
    address: str, temporary: str, *, durable: bool = False, before_publish: Callable[[], None] = lambda: None
) -> Iterator[IO[bytes]]:
    """On a disk, it is written at the path `temporary` and then renamed. If `durable`, it survives a power cut."""
    if scheme_of(address) != "file":  # an object store shows an object only once it is complete
        store, path = locate(address)
        with tempfile.NamedTemporaryFile() as staged:
            yield staged.file
            staged.flush()
            before_publish()
            with store_errors():
                store.put_file(staged.name, path)
        return
    os.makedirs(folder := os.path.dirname(address), exist_ok=True)
    try:
        with open(temporary, "wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        before_publish()
        os.replace(temporary, address)
        if durable:
            _sync_folder(folder)
    finally:
        with suppress(OSError):
            os.remove(temporary)


def move(source: str, target: str) -> None:
    """The target appears whole. An object store copies, so after a crash the source may still be there too."""
    if scheme_of(source) != "file":
        (store, old), (_, new) = locate(source), locate(target)
        with store_errors():
            store.cp_file(old, new)
            store.rm_file(old)
        return
    os.makedirs(folder := os.path.dirname(target), exist_ok=True)
    os.replace(source, target)
    _sync_folder(folder)


def _sync_folder(path: str) -> None:
    """So that after a power cut, no later removal has taken effect without this file."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # some mounts cannot
            raise
    finally:
        os.close(descriptor)
