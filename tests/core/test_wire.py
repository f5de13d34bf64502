import pytest
from hypothesis import given
from hypothesis import strategies as st

from a2ad.core import wire
from a2ad.core.errors import InvalidParams
from a2ad.generated import a2a_pb2 as pb
from tests.core.fuzzing import spliced
from tests.support.json_strategies import messages
from tests.support.wire import send_request

ENCODED = messages(pb.SendMessageRequest).map(lambda m: m.SerializeToString(deterministic=True))


@given(st.binary() | ENCODED.flatmap(spliced))
def test_any_bytes_are_a_request_or_invalid(encoded):
    try:
        request = wire.parse(pb.SendMessageRequest, encoded)
    except InvalidParams as refusal:
        assert refusal.field or "not a valid SendMessageRequest" in refusal.message
    else:
        assert request.ByteSize() == len(request.SerializeToString())


@pytest.mark.parametrize(("unknown_fields", "field"), [(9, "message.parts[0].text"), (10**6, None)])
def test_the_fault_is_looked_for_only_in_a_small_request(unknown_fields, field):
    encoded = send_request("????").SerializeToString().replace(b"????", b"\xff" * 4)
    with pytest.raises(InvalidParams) as refusal:
        wire.parse(pb.SendMessageRequest, encoded + b"\x78\0" * unknown_fields)
    assert (refusal.value.field or None) == field
