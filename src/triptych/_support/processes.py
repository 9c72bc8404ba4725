"""Starts worker processes that leave signals to their parent, and never outlive it."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import loky

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


def worker_pool(count: int, variables: Mapping[str, str] | None = None) -> loky.ProcessPoolExecutor:
    """Unlike the standard library's, these workers are neither forked nor made to run the user's script again."""
    return loky.ProcessPoolExecutor(count, initializer=_serve, initargs=(os.getpid(),), env=variables)


@contextmanager
def allowing_workers() -> Iterator[None]:
    """Lets a worker of a `multiprocessing.Pool` use a `worker_pool`.

    Python forbids a daemon to have children because they would be orphaned, and these end with their parent.
    """
    process = multiprocessing.current_process()
    was_daemon, process.daemon = process.daemon, False
    try:
        yield
    finally:
        process.daemon = was_daemon


def _serve(parent: int) -> None:
    # Ctrl-C and a scheduler's signals reach every process. SIG_IGN would pass on to programs that a worker starts.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    exit_with_parent(parent)


def exit_with_parent(parent: int) -> None:
    """Ends this process once its parent is killed, for which it would otherwise go on waiting."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    if os.name == "posix":
        threading.Thread(target=watch, daemon=True).start()
