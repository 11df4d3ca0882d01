"""Keeps what schemathesis generates from naming any host that the test did not start, and
makes some of it valid enough to get past the first checks."""

import itertools
import os
import re

import requests
import schemathesis

# A model's name chooses a provider, and so a host. A setup installs packages.
REMOVED = re.compile("host|image|repositor|setup|model|provider|network", re.IGNORECASE)
PINNED = re.compile("url|uri|endpoint", re.IGNORECASE)
VALID = {"task": "Hello", "name": "fuzz", "identity": "fuzz"}
# Calls that make what a request's id may name.
FIXTURES = {
    "SessionService/CreateSession": lambda id: {"sessionId": id},
    "AgentService/CreateAgent": lambda id: {"agent": {"agentId": id}},
    "EnvironmentService/CreateEnvironment": lambda id: {
        "environment": {"environmentId": id}
    },
    "VaultService/CreateVault": lambda id: {"vaultId": id},
}

counter = itertools.count()
prepared = set()


def confine(value):
    if isinstance(value, list):
        return [confine(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        name: os.environ["PINNED_URL"] if PINNED.search(str(name)) else confine(item)
        for name, item in value.items()
        if not REMOVED.search(str(name))
    }


def prepare(case):
    """Gives each call resources of its own, and returns their id."""
    id = case.path.rsplit("/", 1)[1]
    if id not in prepared:
        prepared.add(id)
        for name, body in FIXTURES.items():
            url = f"{case.operation.schema.get_base_url().rstrip('/')}/berth.v1.{name}"
            headers = {"Authorization": case.headers["Authorization"]}
            requests.post(url, json=body(id), headers=headers).raise_for_status()
    return id


def mostly_valid(case, number):
    """A request with ids that exist, and one of the generated fields."""
    id = prepare(case)
    content = case.operation.definition.raw["requestBody"]["content"]
    message = content["application/json"]["schema"]["$ref"].rsplit("/", 1)[1]
    fields = case.operation.schema.raw_schema["components"]["schemas"][message]
    first = next(iter(fields["properties"]), "")
    body = {
        name: value for name, value in VALID.items() if name in fields["properties"]
    }
    generated = [item for item in case.body.items() if item[0] != first]
    if generated:
        body.update([generated[number % len(generated)]])
    if first.endswith("Id"):
        body[first] = id
    elif isinstance(resource := case.body.get(first), dict):
        body[first] = dict(list(resource.items())[-1:]) | {f"{first}Id": id}
    return body


@schemathesis.hook
def before_call(context, case, **kwargs):
    number = next(counter)
    if number % 3 and isinstance(case.body, dict):
        case.body = mostly_valid(case, number)
    case.body = confine(case.body)
    if case.path.endswith("/GetModel"):
        case.body = {"name": "anthropic/scripted"}
