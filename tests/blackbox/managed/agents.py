"""What an agent's definition does in a session."""

import json

from definitions import ASK, CRM, LOOKUP, MODEL, SERVER
from steps import TOOLSET, answer, ask, exchange, message, refused


def create(client, name="A", **fields):
    return client.beta.agents.create(name=name, model=MODEL, **fields)


def start(client, agent, environment="default"):
    return client.beta.sessions.create(agent=agent, environment_id=environment)


def team(*entries):
    return {"type": "coordinator", "agents": entries}


def spawn(agent, prompt):
    return "!spawn_agent " + json.dumps({"agent": agent, "prompt": prompt})


def waiting_call(client, session, task):
    (event_id,) = exchange(client, session.id, message(task))[-1].stop_reason.event_ids
    return event_id


def confirm(client, session, task):
    event = {
        "type": "user.tool_confirmation",
        "tool_use_id": waiting_call(client, session, task),
        "result": "allow",
    }
    return answer(exchange(client, session.id, event))


def permissions(client):
    configs = [
        {"name": "bash", "permission_policy": ASK},
        {"name": "write", "enabled": False},
    ]
    agent = client.beta.agents.create(
        name="Careful",
        model={"id": MODEL, "effort": "low"},
        tools=[{**TOOLSET, "configs": configs}],
    )
    session = start(client, agent.id)
    assert confirm(client, session, "$ echo approved | tee f") == "approved"
    assert "approved" in ask(client, session.id, '!read {"file_path": "f"}')


def archiving(client):
    agent, other = create(client), create(client)
    limited = {"type": "cloud", "networking": {"type": "limited"}}
    environment = client.beta.environments.create(name="E", config=limited)
    connected = create(client, tools=[CRM], mcp_servers=[SERVER])
    with refused(400, "does not allow the MCP server .*crm.test:443"):
        start(client, connected.id, environment.id)
    limited["networking"]["allowed_hosts"] = ["crm.test"]
    client.beta.environments.update(environment.id, config=limited)
    start(client, connected.id, environment.id)

    session = start(client, agent.id, environment.id)
    client.beta.agents.archive(agent.id)
    client.beta.environments.archive(environment.id)
    assert ask(client, session.id, "Still there?") == "Still there?"
    overridden = {"type": "agent_with_overrides", "id": agent.id, "system": "Hi"}
    for reference in [agent.id, overridden]:
        with refused(400, "the agent .* is archived"):
            start(client, reference)
    with refused(400, "the environment .* is archived"):
        start(client, other.id, environment.id)


def rosters(client):
    worker = create(client, "Worker", tools=[TOOLSET, LOOKUP])
    outsider = create(client, tools=[TOOLSET])
    lead = create(client, "Lead", multiagent=team(worker.id, {"type": "self"}))
    client.beta.agents.update(worker.id, name="Idler", tools=[])
    lead = client.beta.agents.update(lead.id, system="Delegate.")
    pinned = [(each.id, each.version) for each in lead.multiagent.agents]
    assert (pinned, lead.tools) == ([(worker.id, 1), (lead.id, 2)], [])

    # Members have their own tools and share the files, though this coordinator has no tools.
    session = start(client, lead.id)
    assert [each.name for each in session.agent.multiagent.agents] == ["Worker", "Lead"]
    ask(client, session.id, spawn(worker.id, "$ echo shared > f"))
    assert ask(client, session.id, spawn(worker.id, "$ cat f")).startswith("shared")
    result = {
        "type": "user.custom_tool_result",
        "custom_tool_use_id": waiting_call(
            client, session, spawn(worker.id, "!lookup {}")
        ),
        "content": [{"type": "text", "text": "Found"}],
    }
    assert answer(exchange(client, session.id, result)).startswith("Found")
    assert ask(client, session.id, spawn(lead.id, "Hello")).startswith("Hello")
    assert "set `agent` to one of" in ask(client, session.id, spawn(outsider.id, "Hi"))

    # The coordinator's settings bind them.
    configs = [{"name": "bash", "permission_policy": ASK}]
    client.beta.agents.update(lead.id, tools=[{**TOOLSET, "configs": configs}])
    asking = start(client, lead.id)
    assert confirm(client, asking, spawn(worker.id, "$ echo ran")).startswith("ran")

    client.beta.agents.archive(worker.id)
    assert ask(client, session.id, spawn(worker.id, "$ cat f")).startswith("shared")
    with refused(400, f"{worker.id}.* is archived"):
        start(client, lead.id)
    assert client.beta.agents.update(lead.id, name="Boss").multiagent
    assert client.beta.agents.update(lead.id, multiagent=None).multiagent is None
