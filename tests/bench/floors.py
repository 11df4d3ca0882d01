"""Measures lower bounds on a step's cost, with no HTTP and no sandbox. Prints times as JSON."""

import json
import tempfile
import time
from itertools import pairwise

from agents import connect, langgraph_loop
from langchain_core.messages import AIMessage
from timing import timed


def commits(database):
    connection = connect(database)
    connection.execute("CREATE TABLE log (body)")

    def commit():
        with connection:
            connection.execute("INSERT INTO log VALUES (?)", [bytes(1024)])

    return [timed(commit) for _ in range(1000)]


def langgraph_alone(database):
    asked = []

    def reply(_):
        asked.append(time.perf_counter())
        call = {"name": "bash", "args": {"command": ""}, "id": str(len(asked))}
        return AIMessage("Done.", tool_calls=[call] if len(asked) <= 200 else [])

    langgraph_loop(lambda _: reply, lambda *_: "0" * 1024, database)("alone", "Count.")
    return [later - earlier for earlier, later in pairwise(asked)]


with tempfile.TemporaryDirectory() as folder:
    floors = [
        ("A synced SQLite commit of 1 KiB", commits(f"{folder}/a.db")),
        (
            "A LangGraph step with no HTTP and no sandbox",
            langgraph_alone(f"{folder}/b.db"),
        ),
    ]
print(json.dumps(floors))
