"""A Wire that speaks A2A 0.3, so that one scenario runs on every binding and version."""

from contextlib import asynccontextmanager

from a2ad.core import codec, legacy
from a2ad.core.methods import GRPC, LEGACY_VERSION
from tests.support.http_wire import JsonRpcWire
from tests.support.wire import BINDINGS, open_wire

DIALECTS = [*BINDINGS, LEGACY_VERSION]


class LegacyWire(JsonRpcWire):
    def __init__(self, server, *, headers=None, **common):
        super().__init__(server, headers={"a2a-version": None, **(headers or {})}, **common)

    def _write(self, method, fields):
        name, params = legacy.write_request(method, codec.from_json(fields, method.request))
        verb, url, envelope = super()._write(method, params)
        return verb, url, envelope | {"method": name}

    def _read(self, method, document, status):
        return legacy.read_result(method, self._result(document, status))


@asynccontextmanager
async def open_dialect(server, dialect=GRPC, **options):
    if dialect != LEGACY_VERSION:
        async with open_wire(server, dialect, **options) as wire:
            yield wire
        return
    wire = LegacyWire(server, **options)
    try:
        yield wire
    finally:
        await wire.close()
