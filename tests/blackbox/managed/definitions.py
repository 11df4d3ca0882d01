"""Agents and environments, as resources."""

from concurrent.futures import ThreadPoolExecutor

import skills
from steps import TOOLSET, refused

MODEL = "claude-sonnet-5-6"
ALLOW = {"type": "always_allow"}
ASK = {"type": "always_ask"}
SERVER = {"type": "url", "name": "my_crm", "url": "https://crm.test/mcp"}
CRM = {"type": "mcp_toolset", "mcp_server_name": "my_crm"}
LOOKUP = {
    "type": "custom",
    "name": "lookup",
    "description": "Finds an order.",
    "input_schema": {"type": "object", "properties": {"id": {"type": "string"}}},
}


def plain(items):
    return [item.model_dump(exclude_none=True) for item in items]


def ids(items):
    return [item.id for item in items]


def resources(client):
    for scenario in [versions, tools, refusals, environments, skills.versions]:
        scenario(client)


def versions(client):
    agents = client.beta.agents
    first = agents.create(
        name="Poet",
        model={"id": MODEL, "effort": "high"},
        system="Rhyme",
        description="Writes verse",
        metadata={"team": "a", "tier": "1"},
    )
    assert (first.version, first.model.id, first.tools) == (1, MODEL, [])
    assert agents.retrieve(first.id) == first

    second = agents.update(
        first.id,
        version=1,
        model="openai/gpt-5",
        system=None,
        metadata={"team": None, "owner": "b"},
    )
    assert (second.model.id, second.model.effort.type) == ("openai/gpt-5", "high")
    assert (second.name, second.description) == ("Poet", "Writes verse")
    assert (second.system, second.metadata) == (None, {"tier": "1", "owner": "b"})
    assert second.created_at == first.created_at < second.updated_at
    assert agents.update(first.id, name="Poet") == second
    with refused(409, "the latest version is 2"):
        agents.update(first.id, version=1, name="Stale")
    assert agents.retrieve(first.id, version=1) == first
    assert list(agents.versions.list(first.id, limit=1)) == [second, first]

    # Updates that name no version lose nothing to each other.
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda k: agents.update(first.id, metadata={k: k}), "uvwxyz"))
    assert agents.retrieve(first.id).metadata.keys() >= set("uvwxyz")

    middle, last = (agents.create(name="Twin", model=MODEL) for _ in range(2))
    assert ids(agents.list(limit=1)) == [last.id, middle.id, first.id]
    at = middle.created_at
    assert ids(agents.list(created_at_gte=at, created_at_lte=at)) == [middle.id]

    archived = agents.archive(first.id)
    assert archived.archived_at and agents.archive(first.id) == archived
    assert agents.retrieve(first.id, version=1).archived_at == archived.archived_at
    assert ids(agents.list()) == [last.id, middle.id]
    assert ids(agents.list(include_archived=True))[-1] == first.id
    with refused(400, "archived"):
        agents.update(first.id, name="Again")
    assert agents.retrieve("default").model.id == "default"
    with refused(400, "cannot be archived"):
        agents.archive("default")
    with refused(404, "there is no agent"):
        agents.versions.list("agent_none")


def tools(client):
    agents = client.beta.agents
    toolset = {
        **TOOLSET,
        "default_config": {"enabled": False, "permission_policy": ASK},
        "configs": [
            {
                "name": "read",
                "type": "read",
                "enabled": True,
                "permission_policy": ALLOW,
            },
            {"name": "bash", "type": "bash", "enabled": True, "permission_policy": ASK},
        ],
    }
    crm = {
        **CRM,
        "default_config": {"enabled": False, "permission_policy": ALLOW},
        "configs": [{"name": "orders.find", "enabled": True, "permission_policy": ASK}],
    }
    written = [toolset, crm, {**LOOKUP, "permission_policy": ASK}]
    agent = agents.create(name="A", model=MODEL, tools=written, mcp_servers=[SERVER])
    assert (plain(agent.tools), plain(agent.mcp_servers)) == (written, [SERVER])
    assert agents.update(agent.id, tools=written) == agent

    def defaults(policy):
        return {
            "default_config": {"enabled": True, "permission_policy": policy},
            "configs": [],
        }

    agent = agents.update(agent.id, tools=[TOOLSET, CRM, LOOKUP])
    assert plain(agent.tools) == [
        TOOLSET | defaults(ALLOW),
        CRM | defaults(ASK),
        LOOKUP,
    ]
    with refused(400, "not in mcp_servers"):
        agents.update(agent.id, mcp_servers=None)
    with refused(400, "needs an mcp_toolset"):
        agents.update(agent.id, tools=[])
    assert agents.update(agent.id, tools=None, mcp_servers=[]).tools == []


def refusals(client):
    def configured(**config):
        return {"tools": [{**TOOLSET, "configs": [config]}]}

    def team(*entries):
        return {"multiagent": {"type": "coordinator", "agents": entries}}

    def create(**fields):
        return client.beta.agents.create(**{"name": "A", "model": MODEL, **fields})

    member, archived = create(), client.beta.agents.archive(create().id)
    coordinator = create(**team(member.id))
    role = {"type": "aws_role", "role_arn": "arn"}
    for fields, text in [
        ({"name": " "}, "name: is blank"),
        ({"name": "a\0"}, "400 name: has a line break"),
        ({"metadata": {"a": "\0"}}, "400 metadata.a: "),
        ({"model": "qwen3"}, "400 model: .* must be PROVIDER/MODEL"),
        ({"model": {"id": MODEL, "effort": "huge"}}, "model.effort: "),
        ({"model": {"id": MODEL, "sped": "fast"}}, "unknown field `sped`"),
        ({"model": {"id": MODEL, "speed": "fast"}}, "speed of fast is not supported"),
        ({"model": {"id": MODEL, "inference_geo": "us"}}, "geo is not supported"),
        ({"execution_identity": role}, "aws_role is not supported"),
        ({"tools": [TOOLSET, TOOLSET]}, r"tools\[1\]: repeats"),
        ({"tools": [TOOLSET, {**LOOKUP, "name": "a b"}]}, r"400 tools\[1\].name: "),
        ({"tools": [{**LOOKUP, "input_schema": {}}]}, r"400 tools\[0\].input_schema: "),
        (configured(name="python"), r"configs\[0\].name: "),
        (configured(name="bash", permission_policy={"type": "auto"}), "auto is not"),
        (configured(name="web_fetch", blocked_domains=["a.test"]), "domains is not"),
        ({"skills": [{"type": "anthropic", "skill_id": "xlsx"}]}, "xlsx.* is not"),
        (
            {"multiagent": {"type": "multiagent_20261001", "advisor": None}},
            "is not sup",
        ),
        (team({"type": "advisor", "model": MODEL}), "advisor .* is not supported"),
        (team(), "multiagent.agents: is empty"),
        (team(member.id, member.id), r"multiagent.agents\[1\]: .* already listed"),
        (team(archived.id), r"multiagent.agents\[0\]: is archived"),
        (team(coordinator.id), "cannot be nested"),
    ]:
        with refused(400, text):
            create(**fields)
    with refused(404, r"multiagent.agents\[0\]: there is no version 2"):
        create(**team({"type": "agent", "id": member.id, "version": 2}))
    with refused(404, r"skills\[0\].skill_id: there is no skill"):
        create(skills=[{"type": "custom", "skill_id": "skill_none"}])


def environments(client):
    environments = client.beta.environments
    first = environments.create(name="Open", metadata={"a": "1", "b": "2"})
    assert first.config.networking.type == "unrestricted"

    def configure(**config):
        return environments.update(first.id, config={"type": "cloud", **config}).config

    packages = {
        name: ["z", "a"] for name in ["apt", "cargo", "gem", "go", "npm", "pip"]
    }
    limited = {"type": "limited", "allowed_hosts": ["a.test"]}
    config = configure(networking=limited, packages=packages)
    closed = {"allow_mcp_servers": False, "allow_package_managers": False}
    assert config.networking.model_dump() == limited | closed
    config = configure(networking={"type": "limited", "allow_mcp_servers": True})
    assert config.networking.model_dump() == limited | closed | {
        "allow_mcp_servers": True
    }
    assert config.packages.model_dump() == {"type": "packages", **packages}
    changed = environments.update(first.id, name="Shut", metadata={"a": "", "b": None})
    assert (changed.name, changed.metadata, changed.config) == ("Shut", {}, config)

    with refused(400, r"config.networking.allowed_hosts\[0\]: "):
        configure(networking={"type": "limited", "allowed_hosts": ["a b"]})
    with refused(400, r"config.packages.npm\[0\]: "):
        configure(packages={"npm": ["--force"]})
    with refused(400, "self_hosted is not supported"):
        environments.create(name="A", config={"type": "self_hosted"})
    with refused(400, "account is not supported"):
        environments.create(name="A", scope="account")

    second = environments.create(name="Shut")
    assert ids(environments.list(limit=1)) == [second.id, first.id]
    assert environments.archive(first.id).archived_at
    assert ids(environments.list()) == [second.id]
    assert environments.delete(second.id).environment_id == second.id
    assert ids(environments.list(include_archived=True)) == [first.id]
    with refused(404, "there is no environment"):
        environments.retrieve(second.id)


def change_native(client):
    """Changes the agent and the environment `native`, which gRPC made."""
    agent = client.beta.agents.retrieve("native")
    assert (agent.name, agent.model.id, agent.mcp_servers) == ("native", MODEL, [])
    asking = {**TOOLSET, "configs": [{"name": "bash", "permission_policy": ASK}]}
    client.beta.agents.update("native", model=MODEL, tools=[asking], mcp_servers=[])
    config = {"type": "cloud", "packages": {"pip": ["six"]}}
    environment = client.beta.environments.update("native", config=config)
    assert environment.config.networking.allowed_hosts == []
