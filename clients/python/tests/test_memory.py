import uuid

import pytest

import berth
from berth import v1


def texts(memories):
    return [memory.text for memory in memories]


def test_memories_are_added_searched_corrected_and_deleted(client):
    scope = {"identity": uuid.uuid4().hex, "store": "boats"}
    boat = client.memories.add("Sails a boat", **scope)
    client.memories.add("Drinks tea", **scope)
    assert texts(client.memories.list(**scope)) == ["Drinks tea", "Sails a boat"]
    assert texts(client.memories.list(identity=scope["identity"])) == []
    client.memories.correct(boat.memory_id, "Rows a boat")
    assert texts(client.memories.search('"boats*', **scope)) == ["Rows a boat"]
    client.memories.delete(boat.memory_id)
    assert texts(client.memories.list(**scope)) == ["Drinks tea"]


@pytest.mark.parametrize("option", ["user_id", "correlation_id"])
def test_a_turn_reports_what_it_recalled_and_stored_for_its_identity(client, option):
    identity = uuid.uuid4().hex
    client.save_agent(v1.Agent(agent_id="remembers", memory=v1.MemorySettings()))
    client.memories.add("Sails a boat", identity=identity)
    client.profiles.set(identity, "A skipper")
    assert client.profiles.get(identity) == "A skipper"

    memory = client.run("Which boat?", agent="remembers", **{option: identity}).memory
    assert (memory.identity, memory.has_profile, memory.error) == (identity, True, "")
    assert (memory.retrieved, memory.path) == (1, v1.RETRIEVAL_PATH_SEARCH)
    assert next(client.memories.list(identity=identity)).memory_id == memory.stored_memory_id

    client.profiles.delete(identity)
    with pytest.raises(berth.Error) as missing:
        client.profiles.get(identity)
    assert missing.value.code.name == "NOT_FOUND"
