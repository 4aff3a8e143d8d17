"""Writing a file so that a failure leaves the earlier one as it was."""

import os
import shutil
import signal
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn


def check_target(path: str | os.PathLike[str]) -> Path:
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    if target.is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a folder")
    return target


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Let `finally` clauses run before SIGTERM ends the process. A handler of the program's own is left alone."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return

    def unwind(number: int, _: object) -> NoReturn:
        signal.signal(number, signal.SIG_IGN)  # a second signal must not interrupt the cleaning up
        raise SystemExit(128 + number)

    try:
        signal.signal(signal.SIGTERM, unwind)
        yield
    finally:
        if signal.signal(signal.SIGTERM, signal.SIG_DFL) == signal.SIG_IGN:
            signal.raise_signal(signal.SIGTERM)


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A file beside `path`, with the same ending, that takes its place once it is whole."""
    target = check_target(path)
    if target.exists() and not target.is_file():  # a device or a pipe must be written to, not replaced
        yield Path(path)
        return
    partial = target.with_name(f".{uuid.uuid4().hex}{''.join(Path(path).suffixes[-2:])}")
    with _unwinding_on_sigterm():
        try:
            partial.touch(exist_ok=False)
            if target.exists():
                shutil.copymode(target, partial)
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            os.replace(partial, target)
        finally:
            partial.unlink(missing_ok=True)
