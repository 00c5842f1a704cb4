import subprocess
import sys
from importlib import import_module

from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

from tests.daemon import ROOT


def without_json_names(messages):
    for message in messages:
        without_json_names(message.nested_type)
        for field in message.field:
            field.ClearField("json_name")


def test_the_committed_stubs_match_the_protos(tmp_path):
    protos = sorted((ROOT / "proto").rglob("*.proto"))
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT / 'proto'}"]
    subprocess.run([*protoc, f"-o{tmp_path / 'set'}", *protos], check=True, timeout=60)
    compiled = {
        f.name: f for f in FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    }
    for file in compiled.values():
        without_json_names(file.message_type)
    committed = {
        module.DESCRIPTOR.name: FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        for module in (import_module(f"stepring.v1.{proto.stem}_pb2") for proto in protos)
    }
    assert compiled == committed, "run `make proto`"
