"""Keeps what schemathesis generates from naming any host that the test did not start."""

import os
import re

import schemathesis

# A model's name chooses a provider, and so a host. A setup installs packages.
REMOVED = re.compile("host|image|repositor|setup|model|provider|network", re.IGNORECASE)
PINNED = re.compile("url|uri|endpoint", re.IGNORECASE)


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


@schemathesis.hook
def before_call(context, case, **kwargs):
    case.body = confine(case.body)
    if case.path.endswith("/GetModel"):
        case.body = {"name": "anthropic/scripted"}
