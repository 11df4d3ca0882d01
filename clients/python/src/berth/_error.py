"""The exception for a failed call, and its conversion from a gRPC status."""

import grpc
from google.rpc import error_details_pb2, status_pb2  # type: ignore[import-untyped, unused-ignore]


class Error(Exception):
    """The server rejected a request, or stayed unreachable.

    A failed turn and a command that exits with 1 are results, not errors.
    """

    def __init__(self, code: grpc.StatusCode, message: str, reason: str = "", field: str = ""):
        super().__init__(code, message, reason, field)
        self.code = code
        self.message = message
        self.reason = reason
        """A stable name for the cause, such as `AT_CAPACITY`, if the server gave one."""
        self.field = field
        """The invalid request field, if the code is `INVALID_ARGUMENT`."""

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


def translate(failure: grpc.RpcError) -> Error:
    info, bad_request = error_details_pb2.ErrorInfo(), error_details_pb2.BadRequest()
    for key, value in failure.trailing_metadata() or ():  # type: ignore[misc]
        if key == "grpc-status-details-bin":  # type: ignore[has-type]
            for detail in status_pb2.Status.FromString(value).details:  # type: ignore[has-type]
                detail.Unpack(info)
                detail.Unpack(bad_request)
    field = next((violation.field for violation in bad_request.field_violations), "")
    return Error(failure.code(), failure.details() or "", info.reason, field)
