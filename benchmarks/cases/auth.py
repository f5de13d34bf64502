"""What checking a JWT costs."""

from tests.support.identity import IdentityProvider

from ..load import operations
from ..load.wires import WIRES
from .registry import case


@case("features", "jwt", "grpc", "jsonrpc", needs="a2ad")
async def jwt(bench, binding):
    """The caller keeps one token, as a real one does until it expires."""
    issuer = await bench.enter_async_context(IdentityProvider("RS256"))
    sides = {"no auth": ([], {}), "RS256 JWT": (issuer.flags, issuer.headers())}
    entrants = {}
    for name, (flags, headers) in sides.items():
        server = await bench.serve("a2ad", "shout", *flags)
        entrants[name] = (server, operations.shout(await bench.dial(server, binding, headers)))
    work = f"Auth: SendMessage, {WIRES[binding].title}, 64 in flight"
    anonymous, checked = (await bench.compare(work, entrants, 64)).values()
    kept = checked["rate"] / anonymous["rate"] * 100
    bench.find(f"{work}: rate kept with a JWT", kept, "%", at_least=90)
