import hashlib

import anthropic
from steps import TOOLSET, ask, refused


def sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


def stores(client):
    api = client.beta.memory_stores
    first = api.create(name="First", description="Tea", metadata={"a": "1", "b": "2"})
    second = api.create(name="é" * 255)
    assert api.retrieve(first.id) == first
    assert [store.id for store in api.list(limit=1)] == [second.id, first.id]
    assert list(api.list(created_at_gte=second.created_at)) == [second]
    assert list(api.list(created_at_lte=first.created_at)) == [first]

    changed = api.update(first.id, description="", metadata={"a": None, "c": "3"})
    assert (changed.name, changed.description) == ("First", "")
    assert changed.metadata == {"b": "2", "c": "3"}
    assert changed.updated_at > first.updated_at
    with refused(400, "name: is empty"):
        api.update(first.id, name="")
    with refused(400, "limit: is 101"):
        api.list(limit=101)

    memory = api.memories.create(first.id, path="/a", content="one")
    archived = api.archive(first.id)
    assert archived.archived_at and api.archive(first.id) == archived
    assert list(api.list()) == [second]
    assert len(list(api.list(include_archived=True))) == 2
    with refused(400, "is archived"):
        api.update(first.id, name="Other")
    with refused(400, "is archived"):
        api.memories.create(first.id, path="/b", content="")
    api.memories.delete(memory.id, memory_store_id=first.id)
    assert api.delete(first.id).type == "memory_store_deleted"
    with refused(404, "no memory store"):
        api.memory_versions.list(first.id)


def memories(client):
    store = client.beta.memory_stores.create(name="Notes").id
    api, within = client.beta.memory_stores.memories, {"memory_store_id": store}
    made = api.create(store, path="/notes/a.md", content="é\r\n")
    assert (made.content, made.content_size_bytes) == (None, 4)
    assert made.content_sha256 == sha256("é\r\n")
    assert api.retrieve(made.id, **within).content == "é\r\n"
    for path in ["/notes/a.md", "/notes", "/notes/a.md/b"]:
        with refused(409, made.id):
            api.create(store, path=path, content="")
    for path in ["a", "/", "/a//b", "/a/../b", "/a\0", "/a\u200b", "/e\u0301"]:
        with refused(400, "path: "):
            api.create(store, path=path, content="")
    with refused(400, "content: contains a NUL"):
        api.create(store, path="/nul", content="\0")

    for path in ["/notes/x/1", "/notes/x/2", "/notes-old/é", "/Z"]:
        assert api.create(store, path=path, content="", view="full").content == ""

    def paths(**options):
        return [item.path for item in api.list(store, limit=1, **options)]

    assert paths(depth=1) == ["/Z", "/notes-old/", "/notes/"]
    assert paths(path_prefix="/notes/") == ["/notes/a.md", "/notes/x/1", "/notes/x/2"]
    assert paths(path_prefix="/notes/", depth=1) == ["/notes/a.md", "/notes/x/"]
    assert (
        api.list(store, path_prefix="/notes/", view="full").data[0].content == "é\r\n"
    )
    with refused(400, "path_prefix: does not end"):
        paths(path_prefix="/notes")

    unchanged = {"type": "content_sha256", "content_sha256": made.content_sha256}
    update = {"content": "two", "path": "/b.md", "precondition": unchanged, **within}
    moved = api.update(made.id, **update)
    assert (moved.id, moved.path, moved.created_at) == (
        made.id,
        "/b.md",
        made.created_at,
    )
    assert api.update(made.id, **update) == moved
    with refused(409, "has changed"):
        api.update(made.id, **(update | {"content": "three"}))
    with refused(409, "conflicts with"):
        api.update(made.id, path="/Z", **within)
    with refused(409, "has changed"):
        api.delete(made.id, expected_content_sha256=made.content_sha256, **within)
    api.delete(made.id, expected_content_sha256=sha256("two"), **within)
    with refused(404, "has no file"):
        api.retrieve(made.id, **within)


def versions(client, key):
    client = anthropic.Anthropic(
        base_url=client.base_url, api_key=key, _strict_response_validation=True
    )
    stores = client.beta.memory_stores
    store = stores.create(name="Notes").id
    api, within = stores.memory_versions, {"memory_store_id": store}
    first = stores.memories.create(store, path="/a", content="private")
    with refused(400, "current version"):
        api.redact(first.memory_version_id, **within)
    stores.memories.update(first.id, content="public", **within)
    stores.memories.delete(first.id, **within)
    stores.memories.create(store, path="/a", content="other")

    history = list(api.list(store, memory_id=first.id, view="full", limit=2))
    assert [(it.operation, it.content, it.content_size_bytes) for it in history] == [
        ("deleted", None, None),
        ("modified", "public", 6),
        ("created", "private", 7),
    ]
    author = history[0].created_by
    assert author.api_key_id in key

    def count(**options):
        return len(list(api.list(store, **options)))

    assert [count(api_key_id=author.api_key_id), count(api_key_id="other")] == [4, 0]
    assert [count(operation="created"), count(session_id="none")] == [2, 0]
    assert count(created_at_lte=first.created_at) == 1
    with refused(400, "service_account_id is not supported"):
        count(service_account_id="svac_1")

    redacted = api.redact(first.memory_version_id, **within)
    assert (redacted.path, redacted.content_sha256) == (None, None)
    assert redacted.redacted_by == redacted.created_by == author
    assert api.retrieve(redacted.id, **within) == redacted
    assert api.redact(redacted.id, **within) == redacted


def mounted(client):
    stores = client.beta.memory_stores
    store = stores.create(name="User Preferences!", description="Tastes").id
    stores.memories.create(store, path="/drink", content="tea")
    agent = client.beta.agents.create(name="a", model="scripted", tools=[TOOLSET])
    environment = client.beta.environments.create(name="e")

    def start(*resources):
        return client.beta.sessions.create(
            agent=agent.id, environment_id=environment.id, resources=resources
        )

    resource = {"type": "memory_store", "memory_store_id": store}
    session = start(resource | {"instructions": "Be brief."})
    start()
    [mount] = session.resources
    assert mount.mount_path == "/mnt/memory/user-preferences"
    assert (mount.access, mount.description) == ("read_write", "Tastes")
    assert list(client.beta.sessions.resources.list(session.id)) == [mount]
    listed = client.beta.sessions.list(memory_store_id=store)
    assert [it.id for it in listed] == [session.id]

    task = f"$ cd {mount.mount_path}; cat drink; printf scones > food"
    assert ask(client, session.id, task) == "tea"
    [version] = stores.memory_versions.list(store, session_id=session.id, view="full")
    assert (version.path, version.content) == ("/food", "scones")
    assert version.created_by.session_id == session.id

    assert start(resource | {"access": "read_only"}).resources[0].access == "read_only"
    stores.archive(store)
    with refused(400, "is archived"):
        start(resource)
