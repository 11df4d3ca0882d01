"""Skills and their versions."""

import io
import zipfile

from steps import TOOLSET, ask, refused


def folder(word, name="greet"):
    manifest = f"---\nname: {name}\ndescription: Says {word}\n---\nRun say.\n"
    script = f"#!/bin/sh\necho {word}\n"
    return [
        (f"{name}/SKILL.md", manifest.encode()),
        (f"{name}/bin/say", script.encode()),
    ]


def zipped(files):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writer:
        for path, data in files:
            writer.writestr(path, data)
    return [("skill.zip", archive.getvalue())]


def versions(client):
    skills = client.beta.skills
    skill = skills.create(files=folder("hi"), display_name="Greeter")
    twin = skills.create(files=zipped(folder("hi")))
    assert (skill.display_name, twin.display_name) == ("Greeter", "greet")
    assert skill.id != twin.id and skills.retrieve(skill.id) == skill

    second = skills.versions.create(skill.id, files=folder("hello"))
    assert (second.name, second.description) == ("greet", "Says hello")
    assert skills.versions.retrieve("latest", skill_id=skill.id) == second
    now = skills.retrieve(skill.id)
    assert (now.latest_version_id, now.display_name) == (second.id, "Greeter")
    assert now.created_at == skill.created_at < now.updated_at
    listed = [version.id for version in skills.versions.list(skill.id, limit=1)]
    assert listed == [second.id, skill.latest_version_id]

    content = skills.versions.download(skill.latest_version_id, skill_id=skill.id)
    archive = zipfile.ZipFile(io.BytesIO(content.read()))
    assert [(path, archive.read(path)) for path in archive.namelist()] == folder("hi")

    # An agent that is pinned to a deleted version must not get another in its place.
    skills.versions.delete(second.id, skill_id=skill.id)
    with refused(400, "only version"):
        skills.versions.delete(skill.latest_version_id, skill_id=skill.id)
    assert skills.versions.create(skill.id, files=folder("hey")).id not in listed
    with refused(404, "there is no version"):
        skills.versions.retrieve(second.id, skill_id=skill.id)

    with refused(400, "must keep the name"):
        skills.versions.create(skill.id, files=folder("hi", name="other"))
    with refused(400, "files: has no SKILL.md"):
        skills.create(files=folder("hi")[1:])
    with refused(400, "leads out of"):
        skills.create(files=[*folder("hi"), ("greet/../../x", b"")])

    def listing(**filters):
        return [each.id for each in skills.list(limit=2, **filters)]

    built_in = ["code-analysis", "summarise", "web-search"]
    assert listing(source="anthropic") == built_in
    assert listing(source="custom") == [skill.id, twin.id]
    assert skills.delete(skill.id).skill_id == skill.id
    assert listing() == [*built_in, twin.id]
    with refused(404, "there is no skill"):
        skills.versions.create(skill.id, files=folder("hi"))


def sizes(client):
    files = folder("hi")
    room = (32 << 20) - sum(len(data) for _, data in files)
    with refused(400, "32 MiB"):
        client.beta.skills.create(files=[*files, ("greet/a", bytes(room + 1))])
    client.beta.skills.create(files=[*files, ("greet/a", bytes(room))])
    with refused(413, "36 MiB"):
        client.beta.skills.create(files=[("greet/a", bytes(36 << 20))])
    with refused(400, "2000 files"):
        client.beta.skills.create(files=[(f"greet/{n}", b"") for n in range(2001)])


def loading(client):
    skill, twin = (client.beta.skills.create(files=folder("hi")) for _ in range(2))
    client.beta.skills.versions.create(skill.id, files=folder("later"))
    listed = [
        {"type": "custom", "skill_id": skill.id, "version": skill.latest_version_id},
        {"type": "anthropic", "skill_id": "summarise", "version": "latest"},
    ]
    agent = client.beta.agents.create(
        name="A", model="default", tools=[TOOLSET], skills=listed
    )
    assert [each.model_dump() for each in agent.skills] == listed
    session = client.beta.sessions.create(agent=agent.id, environment_id="default")
    assert "Run say." in ask(client, session.id, '!load_skill {"name": "greet"}')
    assert ask(client, session.id, "$ ~/.berth/skills/greet/bin/say") == "hi"

    client.beta.agents.update(
        agent.id, skills=[*listed, {"type": "custom", "skill_id": twin.id}]
    )
    with refused(400, "two skills that are named"):
        client.beta.sessions.create(agent=agent.id, environment_id="default")
