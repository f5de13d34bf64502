"""The manual's recipes, on tokens and keys of each provider's shape."""

import json
import re
import shlex
import time
from collections import defaultdict

import jwt
import pytest

from a2ad.core.errors import A2AError, SetupError, Unauthenticated
from a2ad.service.settings import Settings
from tests.support.identity import IdentityProvider, IssuerKey, bearer
from tests.support.processes import ROOT
from tests.support.wire import text_of

MANUAL = (ROOT / "docs/identity-providers.md").read_text().replace("\\\n", " ")
OBJECT_ID = "0b6f3c1e-5d57-4f0a-9a43-7c2f1d8e6a10"
CLUSTER = "https://kubernetes.default.svc.cluster.local"


class ListedKey(IssuerKey):
    """With the members that a provider adds to it."""

    def __init__(self, algorithm, **members):
        super().__init__(algorithm)
        self._members = members

    @property
    def jwk(self):
        bare = {name: value for name, value in super().jwk.items() if name != "key_ops"}
        return bare | self._members

    def sign(self, claims, **header):
        """A claim or a header set to None is left out."""
        now = int(time.time())
        claims = {k: v for k, v in claims.items() if v is not None} | {"iat": now, "exp": now + 600}
        return jwt.encode(claims, self.signer, self.algorithm, {"kid": self.id, **header})


@pytest.fixture
def follow(serve, dial, agent, tmp_path, monkeypatch):
    """Serves as a section says, with `ours` in place of each issuer that would be contacted."""
    monkeypatch.chdir(tmp_path)

    async def follow(section, *ours):
        line = re.search(rf"## {section}\n.*?a2ad serve agent.py([^\n]*)", MANUAL, re.DOTALL)[1]
        words, settings = shlex.split(line), defaultdict(list)
        for flag, value in zip(words[::2], words[1::2], strict=True):
            settings[flag.removeprefix("--").replace("-", "_")].append(value)
        discovered = [k for k, place in Settings(**settings).keys_by_issuer().items() if not place]
        for theirs, stand_in in zip(discovered, ours, strict=True):
            issuers = settings["jwt_issuer"]
            issuers[:] = [each.replace(theirs, stand_in.url) for each in issuers]
        server = await serve(agent, **settings)
        wire = await dial(server)

        async def whoami(token):
            wire.headers |= bearer(token)
            return text_of(await wire.send())

        whoami.card = server.card()
        return whoami

    return follow


async def assert_not_let_in(whoami, token):
    with pytest.raises(A2AError) as refusal:
        await whoami(token)
    assert refusal.value.http_status in (401, 403)


async def test_entra(follow, issuer):
    key = ListedKey("RS256", use="sig", x5t="x", x5c=["AA=="], cloud_instance_name="cloud")
    async with IdentityProvider() as sts:
        issuer.keys = sts.keys = [key]
        whoami = await follow("Microsoft Entra ID", issuer, sts)
        app = {"oid": OBJECT_ID, "sub": OBJECT_ID, "tid": "TENANT_ID", "roles": ["Agents.Call"]}
        v1 = app | {"iss": f"{sts.url}/", "aud": "api://APP_ID", "appid": "a", "ver": "1.0"}
        v2 = app | {"iss": issuer.url, "aud": "APP_ID", "azp": "a", "ver": "2.0"}
        user = v2 | {"sub": "pairwise", "roles": None, "scp": "read write"}
        assert await whoami(key.sign(v1, x5t=key.id)) == f"jwt:{sts.url}#{OBJECT_ID} Agents.Call"
        assert await whoami(key.sign(v2)) == f"jwt:{issuer.url}#{OBJECT_ID} Agents.Call"
        assert await whoami(key.sign(user)) == f"jwt:{issuer.url}#{OBJECT_ID} read write"
        await assert_not_let_in(whoami, key.sign(v2 | {"roles": None}))

        # All tenants share Entra's keys.
        other = "https://login.microsoftonline.com/another/v2.0"
        with pytest.raises(Unauthenticated, match=f"{other}.*{issuer.url}.*{sts.url}"):
            await whoami(key.sign(v2 | {"iss": other}))

    schemes = whoami.card.security_schemes.values()
    assert {each.open_id_connect_security_scheme.open_id_connect_url for each in schemes} == {
        f"{each.url}/.well-known/openid-configuration" for each in (issuer, sts)
    }


async def test_cognito(follow, issuer):
    [key] = issuer.keys = [ListedKey("RS256", alg="RS256", use="sig")]
    whoami = await follow("Amazon Cognito", issuer)
    app = {"iss": issuer.url, "sub": "CLIENT_ID", "client_id": "CLIENT_ID", "version": 2}
    app |= {"token_use": "access", "scope": "agents/pay"}
    user = app | {"sub": OBJECT_ID, "username": "al", "scope": "openid", "cognito:groups": ["hr"]}
    assert await whoami(key.sign(app, typ=None)) == f"jwt:{issuer.url}#CLIENT_ID agents/pay"
    assert await whoami(key.sign(user, typ=None)) == f"jwt:{issuer.url}#{OBJECT_ID} hr openid"
    for claims, problem in [
        ({"client_id": "other"}, "audience: it names 'other', and this agent takes 'CLIENT_ID'"),
        ({"aud": "https://other.test"}, "another audience"),
        ({"token_use": None}, "another audience: it names none"),
        ({"token_use": "id", "aud": "CLIENT_ID", "client_id": None}, "not an access token"),
    ]:
        with pytest.raises(Unauthenticated, match=problem):
            await whoami(key.sign(user | claims, typ=None))


async def test_keycloak(follow, issuer):
    key = ListedKey("RS256", alg="RS256", use="sig", x5c=["AA=="], **{"x5t#S256": "x"})
    issuer.keys = [ListedKey("RS256", alg="RSA-OAEP", use="enc"), key]
    whoami = await follow("Keycloak", issuer)
    account = {"account": {"roles": ["view-profile"]}}
    claims = {"iss": issuer.url, "aud": ["agents", "account"], "sub": OBJECT_ID, "typ": "Bearer"}
    claims |= {"azp": "billing", "scope": "profile email", "realm_access": {"roles": ["default"]}}
    claims |= {"resource_access": {"agents": {"roles": ["pay"]}} | account}
    assert await whoami(key.sign(claims)) == f"jwt:{issuer.url}#{OBJECT_ID} pay"
    await assert_not_let_in(whoami, key.sign(claims | {"resource_access": account}))
    for kind in ("ID", "Refresh", "Offline", "Logout"):
        with pytest.raises(Unauthenticated, match=f"not an access token: its type is '{kind}'"):
            await whoami(key.sign(claims | {"typ": kind}))


async def test_kubernetes(follow, tmp_path):
    key = ListedKey("RS256", alg="RS256", use="sig")
    (tmp_path / "cluster.jwks").write_text(json.dumps({"keys": [key.jwk]}))
    whoami = await follow("Kubernetes service accounts")

    def token(name, audience="agents"):
        bound = {"namespace": "billing", "serviceaccount": {"name": name, "uid": OBJECT_ID}}
        claims = {"iss": CLUSTER, "aud": [audience], "kubernetes.io": bound}
        return key.sign(claims | {"sub": f"system:serviceaccount:billing:{name}"}, typ=None)

    assert await whoami(token("worker")) == f"jwt:{CLUSTER}#system:serviceaccount:billing:worker"
    await assert_not_let_in(whoami, token("default"))
    with pytest.raises(Unauthenticated, match="another audience"):
        await whoami(token("worker", audience=CLUSTER))


@pytest.fixture
def bundle(tmp_path):
    keys = ListedKey("ES256", use="x509-svid", x5c=["AA=="]), ListedKey("ES256", use="jwt-svid")
    document = {"keys": [key.jwk for key in keys], "spiffe_sequence": 1, "spiffe_refresh_hint": 300}
    (tmp_path / "bundle.json").write_text(json.dumps(document))
    return keys


async def test_spiffe(follow, bundle):
    authority, key = bundle
    whoami = await follow("SPIFFE")
    claims = {"sub": "spiffe://example.com/billing/worker", "aud": ["agents"]}
    for token in (key.sign(claims), key.sign(claims | {"iss": "https://spire.test"}, typ="JOSE")):
        assert await whoami(token) == "jwt:spiffe://example.com/billing/worker"
    await assert_not_let_in(whoami, key.sign(claims | {"sub": "spiffe://example.com/web"}))
    with pytest.raises(Unauthenticated, match="not signed by its issuer"):
        await whoami(authority.sign(claims))
    foreign = claims | {"sub": "spiffe://example.com.test/billing/worker"}
    for named in (None, "spiffe://example.com"):
        with pytest.raises(Unauthenticated, match=r"com\.test'.*'spiffe://example.com'"):
            await whoami(key.sign(foreign | {"iss": named}))


async def test_an_issuer_vouches_only_for_its_own_tokens(follow, issuer, bundle):
    [own] = issuer.keys = [ListedKey("ES256")]
    whoami = await follow("Several issuers", issuer)
    person = {"iss": issuer.url, "sub": "alice", "aud": "agents", "scope": "a"}
    workload = {"sub": "spiffe://example.com/billing", "aud": "agents", "scope": "a"}
    assert await whoami(own.sign(person)) == f"jwt:{issuer.url}#alice a"
    assert await whoami(bundle[1].sign(workload)) == "jwt:spiffe://example.com/billing a"
    assert (await whoami(own.sign(person | workload))).startswith(f"jwt:{issuer.url}#")
    for token in (own.sign(workload), bundle[1].sign(person)):
        with pytest.raises(Unauthenticated, match="not signed by its issuer"):
            await whoami(token)


@pytest.mark.parametrize(
    ("issuers", "keys", "problem"),
    [
        ("urn:a,urn:b", "keys.json", "write ISSUER=KEYS, with one of urn:a, urn:b"),
        ("urn:a,urn:b", "urn:c=keys.json", "write ISSUER=KEYS"),
        ("urn:a", "one.json,urn:a=two.json", "two places for urn:a"),
        ("spiffe://example.com", None, "needs its bundle"),
        ("spiffe://example.com/billing", "bundle.json", "name the trust domain"),
    ],
)
def test_keys_belong_to_one_issuer(issuers, keys, problem):
    with pytest.raises(SetupError, match=problem):
        Settings.load(jwt_issuer=issuers, jwt_keys=keys, jwt_audience="agents")
