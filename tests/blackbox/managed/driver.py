"""Runs one scenario against a server: driver.py URL MODULE.FUNCTION [ARGUMENT...]."""

import faulthandler
import importlib
import sys

import anthropic

# A scenario that waits for an event that never comes fails, and shows where it waited.
TIMEOUT_SECONDS = 180

if __name__ == "__main__":
    faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True)
    url, scenario, *arguments = sys.argv[1:]
    module, function = scenario.split(".")
    client = anthropic.Anthropic(
        base_url=url, api_key="any-key", _strict_response_validation=True
    )
    getattr(importlib.import_module(module), function)(client, *arguments)
