"""Drives Berth with the Connect project's client: connect_client.py URL KEY DESCRIPTORS."""

import faulthandler
import sys
from pathlib import Path

import pytest
from connectrpc.client import ConnectClientSync
from connectrpc.code import Code
from connectrpc.compat import google_protobuf_binary_codec, google_protobuf_json_codec
from connectrpc.errors import ConnectError
from connectrpc.method import IdempotencyLevel, MethodInfo, StreamType
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

faulthandler.dump_traceback_later(180, exit=True)
url, key, descriptors = sys.argv[1:]
pool = descriptor_pool.DescriptorPool()
for file in descriptor_pb2.FileDescriptorSet.FromString(
    Path(descriptors).read_bytes()
).file:
    pool.Add(file)


def call(client, kind, name, *requests, **options):
    """Does what a generated stub would, with each request given as a dict."""
    descriptor = pool.FindMethodByName(f"berth.v1.{name}")
    method = MethodInfo(
        name=descriptor.name,
        service_name=descriptor.containing_service.full_name,
        input=message_factory.GetMessageClass(descriptor.input_type),
        output=message_factory.GetMessageClass(descriptor.output_type),
        idempotency_level=IdempotencyLevel.NO_SIDE_EFFECTS
        if options.get("use_get")
        else IdempotencyLevel.UNKNOWN,
        stream_type=StreamType[kind.upper()],
    )
    messages = (method.input(**fields) for fields in requests)
    return getattr(client, f"execute_{kind}")(
        request=messages if descriptor.client_streaming else next(messages),
        method=method,
        headers={"authorization": f"Bearer {key}"},
        **options,
    )


for codec in [
    google_protobuf_binary_codec(),
    google_protobuf_json_codec(ignore_unknown_fields=False),
]:
    client = ConnectClientSync(url, codec=codec)
    session = {"session_id": codec.name()}
    call(client, "unary", "SessionService.CreateSession", session)
    pieces = [{**session, "path": "sum", "data": b"6 * "}, {"data": b"7"}]
    assert (
        call(client, "client_stream", "WorkspaceService.Upload", *pieces).size_bytes
        == 5
    )

    answer = call(
        client,
        "unary",
        "SessionService.RunTask",
        {**session, "task": "$ echo $(($(cat sum)))"},
    )
    assert (answer.success, answer.output) == (True, "42"), answer
    found = call(client, "unary", "SessionService.GetSession", session, use_get=True)
    assert found.session.session_id == codec.name()

    updates = call(client, "server_stream", "SessionService.StreamEvents", session)
    assert any(update.event.HasField("turn_ended") for update in updates)
    pieces = call(
        client, "server_stream", "WorkspaceService.Download", {**session, "path": "sum"}
    )
    assert b"".join(piece.data for piece in pieces) == b"6 * 7"

    with pytest.raises(ConnectError) as error:
        list(
            call(
                client,
                "server_stream",
                "WorkspaceService.Download",
                {**session, "path": "absent"},
            )
        )
    assert error.value.code == Code.NOT_FOUND
    with pytest.raises(ConnectError, match="task") as error:
        call(client, "unary", "SessionService.RunTask", session)
    assert (error.value.code, len(error.value.details)) == (Code.INVALID_ARGUMENT, 1)
