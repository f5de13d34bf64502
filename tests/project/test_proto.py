"""Our contract is the protocol's."""

from importlib.resources import files

import pytest
from a2a.types import a2a_pb2 as official
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

from a2ad.generated import a2a_pb2 as ours


def comparable(file):
    """Without what cannot reach the wire: comments, the file's name and options, and order."""
    file.ClearField("source_code_info")
    file.ClearField("name")
    file.ClearField("options")
    file.message_type.sort(key=lambda message: message.name)
    file.enum_type.sort(key=lambda enum: enum.name)
    for message in file.message_type:
        message.field.sort(key=lambda field: field.number)
        for each in (message, *message.nested_type):
            for field in each.field:
                field.ClearField("json_name")
    return str(file)


@pytest.fixture
def reflected():
    [file] = FileDescriptorSet.FromString((files("a2ad.generated") / "a2a.binpb").read_bytes()).file
    return comparable(file)


def test_the_descriptor_is_that_of_the_official_sdk(reflected):
    assert reflected == comparable(
        FileDescriptorProto.FromString(official.DESCRIPTOR.serialized_pb)
    )


def test_the_stubs_differ_from_it_only_in_package(reflected):
    stubs = comparable(FileDescriptorProto.FromString(ours.DESCRIPTOR.serialized_pb))
    assert stubs.replace("a2ad.v1", "lf.a2a.v1") == reflected
