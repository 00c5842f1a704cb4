"""The descriptors of the public protos: compiled from a checkout, saved as text, and described."""

import tempfile
from pathlib import Path

from google.protobuf import text_format
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorSet
from grpc_tools import protoc

PUBLIC = [f"stepring/v1/{name}.proto" for name in ("executor", "transfer", "lora", "profile")]
ON_ONE_LINE = ("field", "value", "method", "oneof_decl", "options", "reserved_range")


def compile_from(checkout):
    with tempfile.NamedTemporaryFile() as output:
        _protoc(f"-I{checkout / 'proto'}", f"-o{output.name}")
        files = FileDescriptorSet.FromString(Path(output.name).read_bytes())
    for file in files.file:
        for _, message in _messages(file.package, file.message_type):
            for field in message.field:
                if field.json_name == _camel_case(field.name):
                    field.ClearField("json_name")
    return files


def write_stubs(files, folder):
    """A package `stepring` that has nothing but stubs."""
    (folder / "set").write_bytes(files.SerializeToString())
    outputs = f"--python_out={folder}", f"--grpc_python_out={folder}"
    _protoc(f"--descriptor_set_in={folder / 'set'}", *outputs)
    for package in "stepring", "stepring/v1":
        (folder / package / "__init__.py").touch()


def save(files, path):
    """In protobuf's text format, with a line for each field, enum value and method."""
    path.write_text("\n".join(_lines(files, "")) + "\n")


def load(path):
    return text_format.Parse(path.read_text(), FileDescriptorSet())


def describe(files):
    items = {}
    for file in files.file:
        here = f"in {file.name}"  # which names the module of its stubs
        enums = [(file.package, each) for each in file.enum_type]
        for name, message in _messages(file.package, file.message_type):
            items[f"message {name}"] = [here]
            enums += [(name, each) for each in message.enum_type]
            for field in message.field:
                items[f"field {name}.{field.name}"] = _field_traits(message, field)
        for scope, enum in enums:
            items[f"enum {scope}.{enum.name}"] = [here]
            for value in enum.value:
                items[f"value {scope}.{enum.name}.{value.name}"] = [f"number {value.number}"]
        for service in file.service:
            items[f"service {file.package}.{service.name}"] = [here]
            for method in service.method:
                items[f"method {file.package}.{service.name}.{method.name}"] = [
                    f"takes {'stream ' * method.client_streaming}{method.input_type}",
                    f"returns {'stream ' * method.server_streaming}{method.output_type}",
                ]
    return items


def _field_traits(message, field):
    in_oneof = field.HasField("oneof_index") and not field.proto3_optional
    has_presence = field.HasField("oneof_index") or field.type == field.TYPE_MESSAGE
    return [
        f"number {field.number}",
        f"type {field.type_name or FieldDescriptorProto.Type.Name(field.type)}",
        "repeated" if field.label == field.LABEL_REPEATED else "singular",
        f"in oneof {message.oneof_decl[field.oneof_index].name}" if in_oneof else "in no oneof",
        "explicit presence" if has_presence else "implicit presence",
        f"JSON name {field.json_name or _camel_case(field.name)}",
    ]


def _messages(scope, messages):
    for message in messages:
        yield (name := f"{scope}.{message.name}"), message
        yield from _messages(name, message.nested_type)


def _lines(message, indent):
    for field, values in message.ListFields():
        for value in values if hasattr(values, "append") else [values]:
            if field.message_type and field.name not in ON_ONE_LINE:
                yield f"{indent}{field.name} {{"
                yield from _lines(value, indent + "  ")
                yield f"{indent}}}"
            else:
                text = text_format.TextWriter(as_utf8=False)
                text_format.PrintField(field, value, text, as_one_line=True)
                yield indent + text.getvalue().strip()


def _camel_case(name):
    first, *others = name.split("_")
    return first + "".join(each.capitalize() for each in others)


def _protoc(*arguments):
    assert protoc.main(["protoc", *arguments, *PUBLIC]) == 0, "protoc failed; stderr says why"
