import time

from steps import message, refused, restart

YEARLY = {"type": "cron", "expression": "0 9 1 7 *", "timezone": "Europe/Paris"}
TOKEN = "token-of-the-repository-4711"


def eventually(probe):
    while not (found := probe()):
        time.sleep(0.1)
    return found


def basics(client):
    agent = client.beta.agents.create(name="reporter", model="anthropic/scripted")
    return {
        "name": "report",
        "agent": agent.id,
        "environment_id": client.beta.environments.create(name="plain").id,
        "initial_events": [message("Report")],
    }


def manage(client):
    deployments, runs = client.beta.deployments, client.beta.deployment_runs
    given = basics(client)
    for change, text in [
        ({"async_tools": {"type": "enabled"}}, "async_tools is not supported"),
        ({"initial_events": []}, "initial_events: is empty"),
        ({"schedule": YEARLY | {"expression": "0 0 30 2 *"}}, "never matches"),
        ({"schedule": YEARLY | {"timezone": "Paris"}}, "schedule.timezone: .* IANA"),
    ]:
        with refused(400, text):
            deployments.create(**given | change)

    made = deployments.create(
        **given, schedule=YEARLY, description="Yearly", metadata={"a": "1", "b": "2"}
    )
    assert (made.status, made.agent.version) == ("active", 1)
    assert [at.hour for at in made.schedule.upcoming_runs_at] == [7] * 5
    assert made.initial_events[0].content[0].text == "Report"
    assert deployments.retrieve(made.id) == made

    client.beta.agents.update(given["agent"], version=1, system="Be brief.")
    assert deployments.pause(made.id).paused_reason.type == "manual"
    run = deployments.run(made.id)
    assert (run.trigger_context.type, run.agent.version) == ("manual", 1)
    assert runs.retrieve(run.id) == run
    assert client.beta.sessions.retrieve(run.session_id).deployment_id == made.id
    assert [it.id for it in deployments.list(status="paused")] == [made.id]
    assert deployments.unpause(made.id).paused_reason is None

    file = client.beta.files.upload(file=("notes.txt", b"notes"))
    repository = {"type": "github_repository", "url": "https://git.test/a/b"}
    changed = deployments.update(
        made.id,
        agent=given["agent"],
        description=None,
        resources=[
            repository | {"authorization_token": TOKEN},
            {"type": "file", "file_id": file.id},
        ],
    )
    assert (changed.agent.version, changed.description) == (2, None)
    assert [it.type for it in changed.resources] == ["github_repository", "file"]
    assert TOKEN not in changed.to_json()
    changed = deployments.update(made.id, metadata={"a": None})
    assert (changed.metadata, changed.schedule) == ({"b": "2"}, made.schedule)
    assert len(changed.resources) == 2
    changed = deployments.update(made.id, schedule=None, resources=None)
    assert (changed.schedule, changed.resources) == (None, [])

    other = deployments.create(**given, schedule=YEARLY)
    deployments.run(other.id)
    sessions = client.beta.sessions.list(deployment_id=made.id)
    assert [it.id for it in sessions] == [run.session_id]
    assert [it.deployment_id for it in runs.list(limit=1)] == [other.id, made.id]
    assert [it.id for it in runs.list(created_at_lte=run.created_at)] == [run.id]
    assert not list(runs.list(has_error=True))

    archived = deployments.archive(other.id)
    assert (archived.status, archived.schedule.upcoming_runs_at) == ("active", [])
    assert [it.id for it in deployments.list()] == [made.id]
    assert len(list(deployments.list(include_archived=True, limit=1))) == 2
    assert not list(deployments.list(agent_id="another"))
    with refused(400, "archived"):
        deployments.run(other.id)


def come_due(client):
    deployments, runs = client.beta.deployments, client.beta.deployment_runs
    good = deployments.create(**basics(client))
    bad = deployments.create(**basics(client))
    often = YEARLY | {"expression": "*/10 * * * * *"}
    client.beta.agents.archive(bad.agent.id)
    for deployment in good, bad:
        deployments.update(deployment.id, schedule=often)
    restart()

    def first_run(deployment):
        due = {"deployment_id": deployment.id, "trigger_type": "schedule"}
        return eventually(lambda: list(runs.list(**due)))[-1]

    run = first_run(good)
    assert run.session_id and run.trigger_context.scheduled_at.second % 10 == 0
    assert deployments.retrieve(good.id).schedule.last_run_at
    run = first_run(bad)
    assert (run.session_id, run.error.type) == (None, "agent_archived_error")
    reason = deployments.retrieve(bad.id).paused_reason
    assert reason.error.type == "agent_archived_error"
