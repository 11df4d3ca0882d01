import os
import shutil
import uuid

import pytest

from berth import v1


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / f"greet-{uuid.uuid4().hex}"
    (folder / "bin").mkdir(parents=True)
    (folder / "SKILL.md").write_text("---\ndescription: Says hello.\n---\nRun it.\n")
    (folder / "bin/hé").write_text("#!/bin/sh\necho hello\n")
    (folder / "bin/hé").chmod(0o755)
    # As in a reproducible build, and earlier than a zip can represent.
    os.utime(folder / "bin/hé", (0, 0))
    return folder


def test_a_folder_or_a_zip_becomes_a_skill_that_a_pack_brings(client, session_of, folder):
    name = folder.name
    assert client.skills.upload(folder).version == 1
    assert client.skills.get(name).files == ["SKILL.md", "bin/hé"]

    pack = client.packs.save(v1.Pack(pack_id=name, skills=[v1.SkillReference(skill_id=name)]))
    assert client.packs.get(name) == pack and pack in client.packs.list()
    session = session_of(toolset=v1.Toolset(), pack_ids=[name])
    assert "Run it." in session.run(f'!load_skill {{"name": "{name}"}}').output
    assert session.run(f"$ ~/.berth/skills/{name}/bin/hé").output == "hello\n"

    shutil.rmtree(folder / "bin")
    second = client.skills.upload(shutil.make_archive(folder, "zip", folder.parent, name))
    assert second.version == 2 and second in client.skills.list()
    client.packs.delete(name)
    client.skills.delete(name)
    assert pack not in client.packs.list() and second not in client.skills.list()


def test_a_link_is_refused_and_not_followed(client, folder):
    (folder / "outside").symlink_to(folder.parent)
    with pytest.raises(ValueError, match="outside is a link"):
        client.skills.upload(folder)


def test_a_candidate_is_promoted_or_rejected(client, session_of):
    def learn():
        session = session_of(learn_skills=True, toolset=v1.Toolset())
        session.run("Count twice.")
        events = (update.event for update in session.follow())
        return next(
            it for it in events if it.HasField("skill_proposed")
        ).skill_proposed.candidate_id

    candidates, good, poor = client.skill_candidates, learn(), learn()
    assert {good, poor} <= {it.candidate_id for it in candidates.list()}
    skill = candidates.promote(good, skill_id=uuid.uuid4().hex, instructions="Count well.")
    assert client.skills.get(skill.skill_id).instructions.strip() == "Count well."
    candidates.reject(poor)
    assert candidates.get(poor) in candidates.list(v1.SKILL_CANDIDATE_STATE_REJECTED)
