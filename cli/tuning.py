"""Settings of the whole process, which only the command that owns it may change."""

import ctypes
import gc
import os
import resource
import sys
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def before_start() -> None:
    # Each open stream over HTTP/1.1 is a socket.
    with suppress(ValueError, OSError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    if sys.platform == "linux":
        # Without this, each of grpcio's threads preempts the event loop whenever it wakes.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        # glibc would hand each large buffer back to the kernel, and fault its pages in again.
        with suppress(AttributeError):
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
            mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)


def after_start() -> None:
    # What start-up made lives for good, and short-lived objects need fewer looks than the default.
    gc.freeze()
    gc.set_threshold(20_000)
