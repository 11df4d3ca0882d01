"""One session: its turns, event log and files."""

from __future__ import annotations

import io
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, BinaryIO, Unpack

import grpc

from .. import v1
from .._endpoint import RetryBudget
from .._error import Error
from .._options import InputAnswer, MessageOptions, TurnOptions, check, input_fields, message_fields
from .._values import Seconds, duration, encoded, new_id
from ..sandbox.v1 import ExecResponse
from ._actions import answer
from ._context import Context
from ._files import Files
from ._ports import Ports
from ._terminal import Terminals

if TYPE_CHECKING:
    from ._client import Client


class Session(Context, Files, Ports, Terminals):
    def __init__(self, client: Client, session_id: str) -> None:
        super().__init__(client, session_id)
        self._workspace = client.workspace_service

    async def info(self) -> v1.Session:
        request = v1.GetSessionRequest(session_id=self.id)
        return (await self._client.call(self._service.GetSession, request)).session

    async def run(
        self, task: str = "", *, request_id: str = "", **options: Unpack[TurnOptions]
    ) -> v1.RunTaskResponse:
        """Runs one turn, as `Client.run` does."""
        check(options, TurnOptions)
        return await self._client.run(task, session_id=self.id, request_id=request_id, **options)

    async def stream(
        self, task: str, **options: Unpack[TurnOptions]
    ) -> AsyncIterator[v1.StreamEventsResponse]:
        """Runs one turn and yields its updates live, from `turn_started` to `turn_ended`.

        A pending action is yielded first, and then answered if it has a callback.
        """
        check(options, TurnOptions)
        start = (await self.info()).last_sequence
        request_id, turn = "", 0
        async for update in self._follow(start, when_open=v1.StreamEventsResponse()):
            # Sent only once the stream is open, or the first live text would be missed.
            if not request_id:
                request_id = (await self._send(task, v1.DELIVERY_NEXT_TURN, "", options)).request_id
            event = update.event
            if event.message_dropped.request_id == request_id or event.HasField("session_closed"):
                raise dropped(event.message_dropped)
            if event.turn_started.request_id == request_id:
                turn = event.turn_started.turn
            if turn and update.WhichOneof("update"):
                yield update
            if event.turn_ended.request_id == request_id:
                return
            for action in actions_in(event) if turn else ():
                await self._answer_if_open(action, options)

    async def _answer_if_open(self, action: v1.PendingAction, options: TurnOptions) -> None:
        """Checks first, since events can lag and the caller may have answered the action."""
        if action in (await self.info()).pending_actions:
            await answer(self, [action], options)

    async def send(
        self,
        text: str,
        *,
        steer: bool = False,
        request_id: str = "",
        **options: Unpack[MessageOptions],
    ) -> v1.InboxMessage:
        """Queues a message for a new turn, or with `steer` for the running turn's next step.

        It does not wait, so it offers `tools` to the model but does not run them.
        """
        check(options, MessageOptions)
        delivery = v1.DELIVERY_STEER if steer else v1.DELIVERY_NEXT_TURN
        return await self._send(text, delivery, request_id, options)

    async def _send(
        self, text: str, delivery: v1.Delivery.ValueType, request_id: str, options: MessageOptions
    ) -> v1.InboxMessage:
        request = v1.SendMessageRequest(
            session_id=self.id,
            text=text,
            request_id=request_id or new_id(),
            delivery=delivery,
            **message_fields(options),
        )
        return (await self._client.call(self._service.SendMessage, request)).message

    async def pending(self) -> AsyncIterator[v1.InboxMessage]:
        """Lists the messages that the model has not seen yet."""
        request = v1.ListPendingMessagesRequest(session_id=self.id)
        async for page in self._client._pages(self._service.ListPendingMessages, request):
            for message in page.messages:
                yield message

    async def withdraw(self, request_id: str) -> None:
        request = v1.WithdrawMessageRequest(session_id=self.id, message_request_id=request_id)
        await self._client.call(self._service.WithdrawMessage, request)

    async def interrupt(self) -> v1.TurnResult | None:
        """Stops the running turn, if there is one, and returns how it ended."""
        request = v1.InterruptRequest(session_id=self.id, request_id=new_id())
        response = await self._client.call(self._service.Interrupt, request)
        return response.result if response.HasField("result") else None

    async def cancel_tool_call(self, call_id: str) -> None:
        request = v1.CancelToolCallRequest(session_id=self.id, call_id=call_id)
        await self._client.call(self._service.CancelToolCall, request)

    async def submit_result(self, call_id: str, text: str, *, is_error: bool = False) -> None:
        """Answers a client tool's call, or an `ask_user`."""
        request = v1.SubmitToolResultRequest(
            session_id=self.id, call_id=call_id, text=text, is_error=is_error, request_id=new_id()
        )
        await self._client.call(self._service.SubmitToolResult, request)

    async def approve(self, call_id: str) -> None:
        await self._resolve(call_id, True, "")

    async def deny(self, call_id: str, reason: str = "") -> None:
        """Denies a call that is waiting for approval. The model is given the reason."""
        await self._resolve(call_id, False, reason)

    async def _resolve(self, call_id: str, approve: bool, reason: str) -> None:
        request = v1.ResolveApprovalRequest(
            session_id=self.id, call_id=call_id, approve=approve, reason=reason, request_id=new_id()
        )
        await self._client.call(self._service.ResolveApproval, request)

    async def answer_input(self, input_id: str, answer: InputAnswer) -> None:
        """Answers an MCP server's question: with a form's values, "accept" for a URL, "decline"
        or "cancel"."""
        request = v1.AnswerInputRequest(
            session_id=self.id, input_id=input_id, request_id=new_id(), **input_fields(answer)
        )
        await self._client.call(self._service.AnswerInput, request)

    def follow(self, after: int = 0) -> AsyncIterator[v1.StreamEventsResponse]:
        """Yields live output, and each event after the sequence `after` once. Never ends."""
        return self._follow(after, when_open=None)

    async def _follow(
        self, after: int, when_open: v1.StreamEventsResponse | None
    ) -> AsyncIterator[v1.StreamEventsResponse]:
        request = v1.StreamEventsRequest(session_id=self.id, after_sequence=after)
        async for update in self._client._stream(
            self._service.StreamEvents, request, None, when_open
        ):
            if update.HasField("event"):
                request.after_sequence = update.event.sequence
            yield update

    async def events(self) -> AsyncIterator[v1.Event]:
        """Lists the events logged so far."""
        request = v1.ListEventsRequest(session_id=self.id)
        async for page in self._client._pages(self._service.ListEvents, request):
            for event in page.events:
                yield event

    async def messages(self) -> AsyncIterator[v1.Message]:
        """Lists the conversation's messages so far."""
        request = v1.ListMessagesRequest(session_id=self.id)
        async for page in self._client._pages(self._service.ListMessages, request):
            for message in page.messages:
                yield message

    async def network_requests(self) -> AsyncIterator[v1.NetworkRequest]:
        """Lists the requests to hosts that have secrets, and those that the proxy refused."""
        request = v1.ListNetworkRequestsRequest(session_id=self.id)
        async for page in self._client._pages(self._service.ListNetworkRequests, request):
            for item in page.requests:
                yield item

    async def blob(self, blob_id: str) -> bytes:
        """Returns content that an event refers to, such as an image."""
        request = v1.GetBlobRequest(session_id=self.id, blob_id=blob_id)
        return (await self._client.call(self._service.GetBlob, request)).data

    async def exec(
        self, command: str, *, timeout: Seconds | None = None, stdin: str | bytes = b""
    ) -> ExecResponse:
        """Runs a command in the session's sandbox. Not retried after an outage."""
        request = v1.ExecRequest(
            session_id=self.id, command=command, timeout=duration(timeout), stdin=encoded(stdin)
        )
        result = ExecResponse()
        async for update in self._client._stream(self._workspace.Exec, request, RetryBudget(0)):
            result = update.result
        return result

    async def diff(self, path: str = "", *, turn: int = 0, include_ignored: bool = False) -> bytes:
        """Returns the changes to what was cloned or uploaded, as a patch for `git apply`.

        `path` limits it to one folder, and `turn` to one turn. What it leaves out is logged.
        """
        patch = io.BytesIO()
        request = v1.GetDiffRequest(
            session_id=self.id, path=path, turn=turn, include_ignored=include_ignored
        )
        await self._client._receive(self._workspace.GetDiff, request, patch)
        return patch.getvalue()

    async def fork(self, session_id: str = "", *, turn: int | None = None) -> Session:
        """Copies this session's conversation and files, as they are now or were after `turn`."""
        request = v1.ForkSessionRequest(
            session_id=self.id, new_session_id=session_id, turn=turn, request_id=new_id()
        )
        response = await self._client.call(self._service.ForkSession, request)
        return self._client.session(response.session.session_id)

    async def rewind(
        self, turn: int, scope: v1.RewindScope.ValueType = v1.REWIND_SCOPE_BOTH
    ) -> int:
        """Restores the conversation and files to the end of a turn. Turn 0 is the start.

        Returns the sequence number to pass to `undo_rewind`.
        """
        request = v1.RewindRequest(session_id=self.id, turn=turn, scope=scope, request_id=new_id())
        return (await self._client.call(self._service.Rewind, request)).sequence

    async def undo_rewind(self, sequence: int) -> int:
        """Goes back to just before a rewind. This is a rewind too, and can be undone."""
        request = v1.RewindRequest(session_id=self.id, undo_sequence=sequence, request_id=new_id())
        return (await self._client.call(self._service.Rewind, request)).sequence

    def sub_agents(self) -> AsyncIterator[v1.Session]:
        """Lists direct sub-agents, newest first. `Client.session` returns a handle to one."""
        return self._client.list_sessions(parent=self.id)

    async def archive(self) -> None:
        request = v1.ArchiveSessionRequest(session_id=self.id)
        await self._client.call(self._service.ArchiveSession, request)

    async def delete(self) -> None:
        request = v1.DeleteSessionRequest(session_id=self.id)
        await self._client._delete(self._service.DeleteSession, request)

    async def _upload(self, path: str, archive: bool, read: Callable[[], Iterator[bytes]]) -> None:
        chunk = partial(v1.UploadRequest, session_id=self.id, path=path, archive=archive)
        await self._client._send(self._workspace.Upload, lambda: (chunk(data=it) for it in read()))

    async def _download(self, path: str, archive: bool, into: BinaryIO) -> None:
        request = v1.DownloadRequest(session_id=self.id, path=path, archive=archive)
        await self._client._receive(self._workspace.Download, request, into)


def actions_in(event: v1.Event) -> list[v1.PendingAction]:
    """Returns the pending actions that an event announces, including those of sub-agents."""
    if event.HasField("tool_call_deferred"):
        return [v1.PendingAction(tool_call=event.tool_call_deferred)]
    if event.HasField("approval_requested"):
        return [v1.PendingAction(approval=event.approval_requested)]
    if event.HasField("input_requested"):
        return [v1.PendingAction(input=event.input_requested)]
    return list(event.thread_waiting.pending_actions)


def dropped(message: v1.MessageDropped) -> Error:
    """Returns the error that `run` raises when its message is dropped for this reason."""
    if message.reason == v1.DROP_REASON_POLICY_VIOLATION:
        text = f"POLICY_VIOLATION: {message.detail}"
        return Error(grpc.StatusCode.INVALID_ARGUMENT, text, "POLICY_VIOLATION")
    return Error(grpc.StatusCode.ABORTED, "the task was withdrawn before it ran", "MESSAGE_DROPPED")
