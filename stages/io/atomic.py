"""Writes a file so that it appears whole or not at all, on a disk or in an object store."""

import errno
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from stages.io.address import locate, scheme_of, store_errors
from stages.io.object_store import ObjectStore
from stages.io.store_failures import status_of

_COPY_SECONDS = 600
_IS_THERE, _HAS_NO_CONDITIONS = (409, 412), (400, 501)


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
            _change(store, path, lambda: store.put_file(staged.name, path), before_publish)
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


def create(address: str, content: bytes) -> bool:
    """Asks an object store to write it only if nothing is there, which some ignore. False if it refuses to be asked."""
    store, path = locate(address)
    try:
        _change(store, path, lambda: store.pipe_file(path, content, mode="create"), lambda: None)
    except OSError as error:
        if isinstance(error, FileExistsError) or status_of(error) in _IS_THERE:  # s3fs knows only Amazon's wording
            return True
        if status_of(error) in _HAS_NO_CONDITIONS:
            return False
        raise
    return True


def remove(store: Any, path: str, check: Callable[[], None]) -> None:
    with suppress(FileNotFoundError):
        _change(store, path, lambda: store.rm_file(path), check)


def move(source: str, target: str, check: Callable[[], None]) -> None:
    """The target appears whole. An object store copies, so after a crash the source may still be there too."""
    if scheme_of(source) != "file":
        (store, old), (_, new) = locate(source), locate(target)
        _change(store, new, lambda: store.cp_file(old, new), check)
        _await_copy(store, old, new)
        remove(store, old, check)
        return
    check()
    os.makedirs(folder := os.path.dirname(target), exist_ok=True)
    os.replace(source, target)
    _sync_folder(folder)


def _change(store: Any, path: str, request: Callable[[], object], check: Callable[[], None]) -> None:
    """`check` comes before each attempt: what allowed the first may be untrue after an outage."""

    def attempt() -> None:
        check()
        with store_errors():
            request()

    store.ride_out(path, attempt) if isinstance(store, ObjectStore) else attempt()


def _await_copy(store: Any, old: str, new: str) -> None:
    """Azure may answer before it has copied, and the target is empty until it has."""
    with store_errors():
        size, deadline = store.size(old), time.monotonic() + _COPY_SECONDS
        while store.size(new) != size:
            if time.monotonic() > deadline:
                raise OSError(f"the store has not finished copying {new}")
            time.sleep(0.2)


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
