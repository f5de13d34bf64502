"""Keep-alive HTTP/1.1 for requests that are already bytes."""

import asyncio

import httptools

from .reply import Failed, Reply


class _Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport = transport
        self.reply = None
        self._parser = httptools.HttpResponseParser(self)

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_body(self, piece):
        self.reply.add(piece)

    def on_message_complete(self):
        status = self._parser.get_status_code()
        self.reply.end(None if status == 200 else Failed("HTTP", status))

    def connection_lost(self, error):
        if self.reply:
            self.reply.end(ConnectionError("the server closed the connection"))


class Http1:
    """One connection for each call in flight."""

    def __init__(self, host, port):
        self._address = (host, port)
        self._all, self._idle = [], []

    async def exchange(self, request, on_data):
        connection = self._take_idle() or await self._connect()
        connection.reply = reply = Reply(on_data)
        connection.transport.write(request)
        try:
            return await reply.body
        finally:
            if not reply.body.cancelled():
                self._idle.append(connection)

    def _take_idle(self):
        while self._idle:
            if not (connection := self._idle.pop()).transport.is_closing():
                return connection
        return None

    async def _connect(self):
        loop = asyncio.get_running_loop()
        _, connection = await loop.create_connection(_Connection, *self._address)
        self._all.append(connection)
        return connection

    def close(self):
        for connection in self._all:
            connection.transport.abort()
