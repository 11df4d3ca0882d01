import json
import random
import time

from steps import TOOLSET, message, refused

PRICED = "claude-haiku-4-5"
LOOKUP = {
    "type": "custom",
    "name": "lookup",
    "description": "Looks it up.",
    "input_schema": {"type": "object"},
}


def everything(client):
    for scenario in [lifecycle, lists, statuses, tools, budgets, threads]:
        scenario(client)


def creator(client, **agent):
    """A new agent, and a function that creates its sessions."""
    agent = client.beta.agents.create(**{"name": "a", "model": PRICED, **agent})

    def create(**fields):
        fields = {"agent": agent.id, "environment_id": "default", **fields}
        return client.beta.sessions.create(**fields)

    return agent, create


def until(client, session, status):
    while (session := client.beta.sessions.retrieve(session.id)).status != status:
        time.sleep(0.02)
    return session


def say(client, session, text):
    client.beta.sessions.events.send(session.id, events=[message(text)])
    return until(client, session, "idle")


def answers(client, session):
    events = client.beta.sessions.events.list(session.id)
    return [it.content[0].text for it in events if it.type == "agent.message"]


def ids(page):
    return [item.id for item in page]


def cents(amount):
    return {
        "type": "limit",
        "max_list_cost": {"amount": str(amount), "currency": "USD"},
    }


def lifecycle(client):
    sessions = client.beta.sessions
    agent, create = creator(client, system="Be brief.")
    # Text that cannot be compressed, under the longest name, is the largest row of an index.
    long = "".join(chr(random.randrange(0x20000, 0x2A000)) for _ in range(511)) + "\n"
    name = random.randbytes(128).hex()
    session = create(title="First", metadata={"a": "1", name: long})
    assert (session.status, session.title, session.budget) == ("idle", "First", None)
    assert (session.agent.id, session.agent.system) == (agent.id, "Be brief.")
    assert sessions.retrieve(session.id).metadata == {"a": "1", name: long}

    updated = sessions.update(session.id, title=None, metadata={name: None, "b": "2"})
    assert (updated.title, updated.metadata) == (None, {"a": "1", "b": "2"})
    assert updated.updated_at > session.updated_at
    assert sessions.update(session.id, title=None).updated_at == updated.updated_at

    used = say(client, session, "Hello")
    assert (used.usage.output_tokens, used.usage.list_cost.amount) == (100_000, "50")
    assert 0 < used.stats.active_seconds < used.stats.duration_seconds

    archived = sessions.archive(session.id)
    assert archived.status == "terminated"
    assert archived.archived_at == archived.updated_at
    assert sessions.retrieve(session.id).stats == archived.stats
    with refused(400, "archived"):
        sessions.update(session.id, title="Late")
    assert sessions.delete(session.id).type == "session_deleted"
    with refused(404, "no session"):
        sessions.retrieve(session.id)

    started = create(initial_events=[message("One"), message("Two")])
    until(client, started, "idle")
    assert answers(client, started) == ["One", "Two"]

    own = create(
        agent={"type": "agent_with_overrides", "id": agent.id, "system": "Mine."}
    )
    assert (own.agent.system, own.agent.version) == ("Mine.", 1)
    assert client.beta.agents.retrieve(agent.id).system == "Be brief."
    with refused(400, "metadata.a: has a control character"):
        create(metadata={"a": "\0"})
    with refused(400, "async_tools is not supported"):
        create(async_tools={"type": "enabled"})
    with refused(400, "vault_ids is not supported"):
        sessions.update(own.id, vault_ids=[])


def lists(client):
    sessions = client.beta.sessions
    agent, create = creator(client)
    made = [create() for _ in range(3)]
    client.beta.agents.update(agent.id, version=1, system="New")
    made += [create() for _ in range(2)]
    a, b, c, d, e = ids(made)

    def listed(**filters):
        return sessions.list(agent_id=agent.id, **filters)

    assert ids(listed(limit=2)) == [e, d, c, b, a]
    assert ids(listed(limit=2, order="asc")) == [a, b, c, d, e]
    assert ids(listed(limit=1, agent_version=1)) == [c, b, a]
    start, end = made[1].created_at, made[3].created_at
    assert ids(listed(created_at_gte=start, created_at_lt=end)) == [c, b]
    assert ids(listed(created_at_gt=start, created_at_lte=end)) == [d, c]

    first = listed(limit=2)
    last = first.get_next_page().get_next_page()
    middle = listed(limit=2, page=last.prev_page)
    again = listed(limit=2, page=middle.prev_page)
    assert [ids(page.data) for page in (last, middle, again)] == [[a], [c, b], [e, d]]
    assert (first.prev_page, again.prev_page, last.next_page) == (None, None, None)
    assert again.next_page == first.next_page

    sessions.archive(c)
    assert ids(listed()) == [e, d, b, a]
    assert ids(listed(include_archived=True, statuses=["terminated"])) == [c]


def statuses(client):
    agent, create = creator(client)
    idle, retrying = create(), create(initial_events=[message("Overload")])
    assert retrying.status != "idle"
    until(client, retrying, "rescheduling")
    for wanted, expected in [
        (["idle"], [idle]),
        (["running"], []),
        (["rescheduling"], [retrying]),
        (["idle", "rescheduling"], [retrying, idle]),
    ]:
        found = client.beta.sessions.list(agent_id=agent.id, statuses=wanted)
        assert ids(found) == ids(expected), wanted
    with refused(400, "has a turn to finish"):
        client.beta.sessions.update(retrying.id, agent={"tools": [LOOKUP]})
    client.beta.sessions.delete(retrying.id)


def tools(client):
    sessions = client.beta.sessions
    agent, create = creator(client)
    session = create()
    updated = sessions.update(session.id, agent={"tools": [LOOKUP]})
    assert [tool.name for tool in updated.agent.tools] == ["lookup"]
    assert sessions.list(agent_id=agent.id).data[0].agent == updated.agent
    assert client.beta.agents.retrieve(agent.id).tools == []
    say(client, session, "!lookup {}")
    events = sessions.events.list(session.id)
    assert [it.name for it in events if it.type == "agent.custom_tool_use"] == [
        "lookup"
    ]


def budgets(client):
    sessions = client.beta.sessions
    _, create = creator(client)
    session = create(budget=cents(40))
    assert session.budget.max_list_cost.amount == "40"
    say(client, session, "One")
    say(client, session, "Two")
    assert answers(client, session) == ["One"]
    with refused(400, "already spent"):
        sessions.update(session.id, budget=cents(50))

    assert (
        sessions.update(session.id, budget=cents(500)).budget.max_list_cost.amount
        == "500"
    )
    until(client, session, "idle")
    assert answers(client, session)[1].endswith("Two")
    assert sessions.update(session.id, budget=None).budget is None
    with refused(400, "only be given when"):
        sessions.update(session.id, budget=cents(900))

    for amount in ["0", "01", "1.5", "-1", "+1", "9" * 30]:
        with refused(400, "max_list_cost.amount"):
            create(budget=cents(amount))
    with refused(400, "price of anthropic/unlisted is unknown"):
        creator(client, model="anthropic/unlisted")[1](budget=cents(100))


def delegate(prompt):
    return "!spawn_agent " + json.dumps({"prompt": prompt})


def threads(client):
    threads = client.beta.sessions.threads
    _, create = creator(client, tools=[TOOLSET])
    # The built-in agent may start copies of itself, and they may too.
    agent = {"type": "agent_with_overrides", "id": "default", "model": PRICED}
    session, other = create(agent=agent, budget=cents(1000)), create()
    session = say(client, session, delegate(delegate("Deep")))
    assert session.usage.list_cost.amount == "250"

    primary, child, grandchild = threads.list(session.id)
    assert (primary.id, primary.status) == (f"sthr_{session.id}", "idle")
    parents = [it.parent_thread_id for it in (primary, child, grandchild)]
    assert parents == [None, primary.id, child.id]
    assert grandchild.usage.output_tokens == 100_000
    assert ids(threads.list(session.id, limit=1)) == [
        primary.id,
        child.id,
        grandchild.id,
    ]
    assert ids(threads.list(session.id, statuses=["idle"], limit=1)) == [primary.id]
    assert child.id not in ids(client.beta.sessions.list(include_archived=True))

    assert (
        threads.retrieve(grandchild.id, session_id=session.id).session_id == session.id
    )
    assert threads.archive(child.id, session_id=session.id).status == "terminated"
    with refused(400, "primary thread"):
        threads.archive(primary.id, session_id=session.id)
    for stranger in [child.id, primary.id, other.id, "unknown"]:
        with refused(404, "no thread"):
            threads.retrieve(stranger, session_id=other.id)
