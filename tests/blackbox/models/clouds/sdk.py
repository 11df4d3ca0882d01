"""Calls the clouds with their vendors' SDKs, which read their settings from the environment.

Answers each line of JSON on standard input with one line.
"""

import json
import os
import sys

import anthropic
import openai
from azure.identity import DefaultAzureCredential, get_bearer_token_provider
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

VERSION = {"anthropic-version": "2023-06-01"}


def clients():
    entra = get_bearer_token_provider(
        DefaultAzureCredential(), "https://ai.azure.com/.default"
    )
    azure_url = os.environ["AZURE_OPENAI_ENDPOINT"] + "openai/v1"
    has_keys = "AZURE_OPENAI_API_KEY" in os.environ
    return {
        "bedrock": anthropic.AnthropicBedrockMantle(default_headers=VERSION),
        "vertex": anthropic.AnthropicVertex(),
        "foundry": anthropic.AnthropicFoundry(
            azure_ad_token_provider=None if has_keys else entra, default_headers=VERSION
        ),
        "azure": openai.AzureOpenAI(base_url=azure_url, api_version="v1")
        if has_keys
        else openai.OpenAI(base_url=azure_url, api_key=entra),
    }


def call(client, provider, model, fields):
    """Returns the text of the reply."""
    if provider == "azure":
        events = client.responses.create(model=model, stream=True, **fields)
        return "".join(
            it.delta for it in events if it.type == "response.output_text.delta"
        )
    extra = {"anthropic_version": "vertex-2023-10-16"} if provider == "vertex" else None
    events = client.messages.create(
        model=model, stream=True, extra_body=extra, **fields
    )
    return "".join(it.delta.text for it in events if it.type == "content_block_delta")


def signature(url, headers, body, secret):
    """What botocore makes of a request's signed headers, at the time that it names."""
    request = AWSRequest(method="POST", url=url, headers=headers, data=body.encode())
    request.context["timestamp"] = headers["x-amz-date"]
    signer = SigV4Auth(
        Credentials("unused", secret), "bedrock-mantle", os.environ["AWS_REGION"]
    )
    text = signer.string_to_sign(request, signer.canonical_request(request))
    return signer.signature(text, request)


def main():
    by_provider = clients()
    for line in sys.stdin:
        order = json.loads(line)
        if "provider" in order:
            answer = call(by_provider[order["provider"]], **order)
        else:
            answer = signature(**order)
        print(answer, flush=True)


main()
