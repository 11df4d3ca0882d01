"""Conversions between Python values and the API's types."""

import os
import uuid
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
