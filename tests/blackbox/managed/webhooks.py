import json
from pathlib import Path

import pytest
from anthropic.types.beta import BetaWebhookEvent
from standardwebhooks import WebhookVerificationError
from steps import message, refused


def verify(client, path, valid, invalid):
    """Checks recorded posts against secrets that must verify them, and others that must not."""
    posts = json.loads(Path(path).read_text())
    assert posts
    for headers, body in posts:
        assert headers["content-type"] == "application/json"
        for key in valid.split():
            event = client.beta.webhooks.unwrap(body, headers=headers, key=key)
            assert event.id == headers["webhook-id"]
        for key in invalid.split():
            with pytest.raises(WebhookVerificationError):
                client.beta.webhooks.unwrap(body, headers=headers, key=key)
        # `unwrap` does not validate.
        event = BetaWebhookEvent.model_validate_json(body)
        assert not event.model_extra
        assert not event.data.model_extra


def change_resources(client):
    """Repeats the changes that can be repeated, which must send nothing more."""
    beta = client.beta
    agent = beta.agents.create(name="a", model="anthropic/scripted")
    environment = beta.environments.create(name="e")
    for _ in range(2):
        agent = beta.agents.update(agent.id, version=agent.version, system="Be brief.")
        beta.environments.update(environment.id, name="f")
    for resources, made in [
        (beta.environments, environment),
        (beta.vaults, beta.vaults.create(display_name="v")),
        (beta.memory_stores, beta.memory_stores.create(name="m")),
    ]:
        resources.archive(made.id)
        resources.archive(made.id)
        resources.delete(made.id)
    beta.agents.archive(agent.id)


def run_deployment(client):
    """Runs it twice. The second run fails, because its agent is archived."""
    deployments = client.beta.deployments
    agent = client.beta.agents.create(name="a", model="anthropic/scripted")
    made = deployments.create(
        name="d",
        agent=agent.id,
        environment_id=client.beta.environments.create(name="e").id,
        initial_events=[message("Hi")],
    )
    deployments.update(made.id, name="renamed")
    deployments.pause(made.id)
    deployments.unpause(made.id)
    assert deployments.run(made.id).session_id
    client.beta.agents.archive(agent.id)
    assert deployments.run(made.id).error
    deployments.archive(made.id)


def organization(client):
    with refused(400, "the organization API.* is not supported"):
        client.beta.organization.webhooks.list()
