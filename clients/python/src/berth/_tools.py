"""Python functions as client tools."""

import asyncio
import inspect
import json
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar, cast

from pydantic import TypeAdapter
from pydantic_core import to_json

from .v1 import ClientTool

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Tool(Generic[Arguments, Result]):
    """A function that the model can call. The function itself stays callable."""

    def __init__(self, function: Callable[Arguments, Result]) -> None:
        self._function = function
        self._adapter: TypeAdapter[Any] = TypeAdapter(cast(Any, function))
        schema = self._adapter.json_schema()
        if schema["type"] != "object":
            raise TypeError(f"{function.__name__} must take all of its arguments by name")
        self.definition = ClientTool(
            name=function.__name__,
            description=inspect.getdoc(function) or "",
            input_schema_json=json.dumps(schema),
        )
        """The definition that the model sees. It can also go in an agent's `client_tools`."""

    def __call__(self, *arguments: Arguments.args, **named: Arguments.kwargs) -> Result:
        return self._function(*arguments, **named)

    def call_with_json(self, arguments_json: str) -> object:
        """Calls the function with the model's arguments, converted to its annotated types."""
        return self._adapter.validate_json(arguments_json)


def tool(function: Callable[Arguments, Result]) -> Tool[Arguments, Result]:
    """Makes a tool from a function's name, docstring and annotations."""
    return Tool(function)


def result_text(value: object) -> str:
    """Returns a string with any invalid Unicode replaced, and anything else as JSON."""
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    return to_json(value, fallback=str).decode()


# In the blocking client, generate.py replaces `call_async` with `call_blocking`.
async def call_async(function: Callable[[Any], object], argument: object) -> object:
    """Calls a user's function. A plain one runs in a thread, so it cannot block the event loop."""
    result = await asyncio.to_thread(function, argument)
    return await result if inspect.isawaitable(result) else result


def call_blocking(function: Callable[[Any], object], argument: object) -> object:
    result = function(argument)
    return asyncio.run(result) if inspect.iscoroutine(result) else result
