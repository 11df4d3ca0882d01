"""Conversions between Python values and the API's types."""

import os
import uuid
from collections.abc import Iterable
from datetime import timedelta
from typing import TypeAlias

from google.protobuf.duration_pb2 import Duration

from .v1 import ModelSettings, Usage

LocalPath: TypeAlias = str | os.PathLike[str]
Seconds: TypeAlias = float | timedelta
Model: TypeAlias = str | ModelSettings


def new_id() -> str:
    return str(uuid.uuid4())


def duration(time: Seconds | None) -> Duration | None:
    if time is None:
        return None
    message = Duration()
    message.FromTimedelta(time if isinstance(time, timedelta) else timedelta(seconds=time))
    return message


def settings(model: Model | None) -> ModelSettings | None:
    return ModelSettings(name=model) if isinstance(model, str) else model


def cost(usage: Usage) -> float | None:
    """What the tokens cost, or None if the price of any of them is unknown."""
    return None if usage.unpriced_tokens else usage.cost


def encoded(content: str | bytes) -> bytes:
    return content.encode() if isinstance(content, str) else content


def user_name(user: str | int) -> str:
    return str(user) if isinstance(user, int) else user


def check_text(**fields: Iterable[object]) -> None:
    """Protobuf refuses other types too, but names neither the field nor the value."""
    for field, values in fields.items():
        for value in values:
            if not isinstance(value, str | None):
                raise TypeError(f"{field} takes text, not {value!r}")
