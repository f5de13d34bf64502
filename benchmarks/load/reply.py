"""A reply as it arrives, and the ways in which it can be bad."""

import asyncio


class Failed(Exception):
    """The server answered with an error status."""

    def __init__(self, protocol, status):
        super().__init__(f"{protocol} status {status}")
        self.status = status


class WrongReply(Exception):
    def __init__(self, expected, body):
        super().__init__(f"expected {expected}, got {body[:300]!r} ... {body[300:][-300:]!r}")


class Reply:
    __slots__ = ("_on_data", "_pieces", "body")

    def __init__(self, on_data):
        self.body = asyncio.get_running_loop().create_future()
        self._on_data = on_data
        self._pieces = []

    def add(self, piece):
        self._pieces.append(piece)
        if self._on_data:
            self._on_data(piece)

    def end(self, error):
        if self.body.done():
            return
        body = b"".join(self._pieces)
        if error:
            error.add_note(repr(body[-300:]))
            self.body.set_exception(error)
        else:
            self.body.set_result(body)
