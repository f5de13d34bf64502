"""Identifiers that sort by time, so that they append to an index, and cannot be guessed."""

import os
import time


def new_id() -> str:
    """A UUID of version 7, with 62 random bits and a clock finer than the millisecond."""
    millis, nanos = divmod(time.time_ns(), 1_000_000)
    clock = f"{millis:012x}7{nanos >> 8:03x}"
    noise = os.urandom(8).hex()
    variant = "89ab"[int(noise[0], 16) & 3]
    return f"{clock[:8]}-{clock[8:12]}-{clock[12:]}-{variant}{noise[1:4]}-{noise[4:]}"


def now_ms() -> int:
    return time.time_ns() // 1_000_000
