from datetime import UTC, datetime

import pytest
import trustme

from a2ad.core.errors import SetupError
from a2ad.core.keys import load_keys


def test_an_expired_certificate_gives_no_key(tmp_path):
    authority, path = trustme.CA(), tmp_path / "keys.pem"
    expired = authority.issue_cert("a.test", not_after=datetime(2020, 1, 1, tzinfo=UTC))
    expired.cert_chain_pems[0].write_to_path(path)
    with pytest.raises(SetupError, match="has expired"):
        load_keys(path)

    authority.cert_pem.write_to_path(path, append=True)
    with authority.cert_pem.tempfile() as current:
        assert [key.kid for key in load_keys(path)] == [key.kid for key in load_keys(current)]
