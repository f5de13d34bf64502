"""Compile proto/a2a.proto into the folder given as the only argument.

Users import `a2a-sdk` in the same process, and a second `lf.a2a.v1` in protobuf's default pool
crashes at import. So the message classes get a package of our own, while the method paths and the
descriptor that reflection serves keep the protocol's.
"""

import sys
import tempfile
from importlib.resources import files
from pathlib import Path

from google.api import annotations_pb2
from grpc_tools import protoc

PROTO = Path(__file__).parent.parent / "proto" / "a2a.proto"
INCLUDES = [Path(annotations_pb2.__file__).parents[2], files("grpc_tools") / "_proto"]


def compile_proto(root: Path, name: str, *outputs: str) -> None:
    includes = [f"-I{folder}" for folder in (root, *INCLUDES)]
    if protoc.main(["protoc", *includes, *outputs, name]):
        sys.exit(f"protoc could not compile {PROTO}")


def generate(target: Path) -> None:
    text = PROTO.read_text()
    name = "a2ad/generated/a2a.proto"
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        copy = root / name
        copy.parent.mkdir(parents=True)
        copy.write_text(text)
        compile_proto(root, name, f"--grpc_python_out={root}")
        copy.write_text(text.replace("package lf.a2a.v1;", "package a2ad.v1;"))
        compile_proto(root, name, f"--python_out={root}", f"--pyi_out={root}")
        for stub in copy.parent.glob("a2a_pb2*"):
            (target / stub.name).write_bytes(stub.read_bytes())
    descriptor = f"--descriptor_set_out={target / 'a2a.binpb'}"
    compile_proto(PROTO.parent, PROTO.name, descriptor, "--include_source_info")
    (target / "__init__.py").write_text('"""Built from proto/a2a.proto by `make proto`."""\n')


if __name__ == "__main__":
    generate(Path(sys.argv[1]))
