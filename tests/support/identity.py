"""An OIDC issuer on loopback. Its tokens come from PyJWT, which the server does not use."""

import asyncio
import time
import uuid

import jwt
from aiohttp import BasicAuth, web
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

AUDIENCE = "https://agents.test"
CLIENT_SECRET = "a client secret"

_GENERATORS = {
    "RS256": lambda: rsa.generate_private_key(65537, 2048),
    "ES256": lambda: ec.generate_private_key(ec.SECP256R1()),
    "EdDSA": ed25519.Ed25519PrivateKey.generate,
}


class IssuerKey:
    def __init__(self, algorithm="ES256"):
        self.algorithm = algorithm
        self.id = uuid.uuid4().hex
        self.private = _GENERATORS[algorithm]()
        self.signer = jwt.Key.load(self.private, algorithm)

    @property
    def jwk(self):
        algorithm = jwt.get_algorithm_by_name(self.algorithm)
        return algorithm.to_jwk(self.private.public_key(), as_dict=True) | {"kid": self.id}


class IdentityProvider:
    """`async with IdentityProvider() as issuer:` then `serve(agent, **issuer.settings)`.

    The last of `keys` signs. While `status` is not 200, every request is answered with it.
    """

    def __init__(self, algorithm="ES256", ssl=None):
        self.keys = [IssuerKey(algorithm)]
        self.status = 200
        self.key_readings = 0
        self.issued = []
        self._ssl = ssl

    @property
    def settings(self):
        """With `allow=None` over these, a token needs a scope."""
        return {"jwt_issuer": self.url, "jwt_audience": AUDIENCE, "allow": "*,anonymous"}

    @property
    def flags(self):
        return ["--jwt-issuer", self.url, "--jwt-audience", AUDIENCE, "--allow", "*"]

    def claims(self, subject="alice", *, life=3600, **claims):
        """A claim set to None is left out."""
        usual = {"iss": self.url, "aud": AUDIENCE, "sub": subject, "exp": time.time() + life}
        return {name: value for name, value in (usual | claims).items() if value is not None}

    def token(self, subject="alice", *, key=None, header=None, **claims):
        key = key or self.keys[-1]
        header = {"kid": key.id} if header is None else header
        return jwt.encode(self.claims(subject, **claims), key.signer, key.algorithm, header)

    def headers(self, subject="alice", **claims):
        return bearer(self.token(subject, **claims))

    async def _answer(self, request):
        if self.status != 200:
            return web.Response(status=self.status)
        match request.path:
            case "/.well-known/openid-configuration":
                places = {"jwks_uri": f"{self.url}/keys", "token_endpoint": f"{self.url}/token"}
                return web.json_response({"issuer": self.url, **places})
            case "/keys":
                self.key_readings += 1
                unusable = [{"kty": "new", "kid": "x"}, IssuerKey().jwk | {"use": "enc"}]
                return web.json_response({"keys": [*unusable, *(key.jwk for key in self.keys)]})
            case "/token":
                return await self._grant(request)
        return web.Response(status=404)

    async def _grant(self, request):
        client = BasicAuth.decode(request.headers["Authorization"])
        if client.password.replace("+", " ") != CLIENT_SECRET:
            return web.json_response({"error": "invalid_client"}, status=401)
        self.issued.append(self.token(client.login, scope=(await request.post()).get("scope")))
        return web.json_response({"access_token": self.issued[-1], "expires_in": 3600})

    async def __aenter__(self):
        self._handler = web.Server(self._answer, access_log=None)
        loop = asyncio.get_running_loop()
        self._server = await loop.create_server(self._handler, "127.0.0.1", 0, ssl=self._ssl)
        scheme = "https" if self._ssl else "http"
        self.url = f"{scheme}://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        await self._handler.shutdown(0)


def bearer(token):
    return {"authorization": f"Bearer {token}"}
