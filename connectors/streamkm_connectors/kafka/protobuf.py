"""Decodes Protobuf messages with schemas that are compiled from `.proto` text at run time."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory
from google.protobuf.message import DecodeError

_MAIN_FILE = "streamkm-message.proto"
#: A registry lets schemas import these files without declaring them as references.
_BUILTIN_IMPORTS = {
    "confluent/type/decimal.proto": 'syntax = "proto3"; package confluent.type;'
    " message Decimal { bytes value = 1; uint32 precision = 2; int32 scale = 3; }",
    "confluent/meta.proto": 'syntax = "proto3"; package confluent; import "google/protobuf/descriptor.proto";'
    " message Meta { string doc = 1; map<string, string> params = 2; repeated string tags = 3; }"
    + "".join(
        f" extend google.protobuf.{scope}Options {{ Meta {scope.lower()}_meta = 1088; }}"
        for scope in ("File", "Message", "Field", "Enum")
    ),
}


class ProtobufSchema:
    def __init__(self, text: str, imports: dict[str, str]) -> None:
        """Compile `text`, or raise `ValueError`. `imports` maps the name of each imported file to its text."""
        with tempfile.TemporaryDirectory() as directory:
            root = Path(directory).resolve()
            for name, content in {**_BUILTIN_IMPORTS, **imports, _MAIN_FILE: text}.items():
                path = (root / name).resolve()
                if not path.is_relative_to(root):
                    raise ValueError(f"the import path {name!r} is outside the schema's directory")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(content)
            command = sys.executable, "-m", "grpc_tools.protoc", "-I.", "--include_imports", "-ofiles.bin", _MAIN_FILE
            result = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
            if result.returncode:
                raise ValueError(result.stderr.strip().partition("\n")[0])
            descriptor_set = descriptor_pb2.FileDescriptorSet.FromString((root / "files.bin").read_bytes())
        self._pool = descriptor_pool.DescriptorPool()
        for file_descriptor in descriptor_set.file:
            self._pool.Add(file_descriptor)
        self._main_descriptor = descriptor_set.file[-1]

    def decode(self, payload: bytes) -> dict[str, Any]:
        """Decode `payload`, which starts with the path to its message type: a count, then that many indices."""
        index_count, offset = _read_zigzag_varint(payload, 0)
        name_parts = [self._main_descriptor.package] if self._main_descriptor.package else []
        message_types = self._main_descriptor.message_type
        for _ in range(index_count or 1):
            index, offset = _read_zigzag_varint(payload, offset) if index_count else (0, offset)
            name_parts.append(message_types[index].name)
            message_types = message_types[index].nested_type
        message_class = message_factory.GetMessageClass(self._pool.FindMessageTypeByName(".".join(name_parts)))
        try:
            message = message_class.FromString(payload[offset:])
        except DecodeError as error:
            raise ValueError(error) from None
        row: dict[str, Any] = json_format.MessageToDict(
            message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
        )
        return row


def _read_zigzag_varint(data: bytes, offset: int) -> tuple[int, int]:
    """Return the signed variable-length integer at `offset` in `data`, and the offset after it."""
    value = shift = 0
    while True:
        byte = data[offset]
        offset += 1
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return (value >> 1) ^ -(value & 1), offset
