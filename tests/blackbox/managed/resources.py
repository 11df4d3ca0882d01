import hashlib
import os
import pathlib

from steps import TOOLSET, ask, refused, restart

UPLOADS = "/mnt/session/uploads"
OUTPUTS = "/mnt/session/outputs"


def create(client, *resources):
    agent = client.beta.agents.create(name="a", model="scripted", tools=[TOOLSET])
    return client.beta.sessions.create(
        agent=agent.id, environment_id="default", resources=resources
    )


def mount(file, path=None):
    return {"type": "file", "file_id": file.id, "mount_path": path}


def files_and_outputs(client):
    files, resources = client.beta.files, client.beta.sessions.resources
    content = os.urandom(3 * 2**20)
    large = files.upload(file=("large.bin", content))
    small = files.upload(file=("small.csv", b"a,b"))
    session = create(client, mount(large), mount(small, "/workspace/in//data.csv"))
    first, second = session.resources
    assert (first.file_id, first.mount_path) == (large.id, f"{UPLOADS}/{large.id}")
    assert second.mount_path == "/workspace/in/data.csv"
    files.delete(large.id)
    restart()
    assert list(files.list(scope_id=session.id)) == []
    digest = hashlib.sha256(content).hexdigest()
    look = f"$ cat in/data.csv; sha256sum <{first.mount_path}"
    assert ask(client, session.id, look) == f"a,b{digest}  -"

    # The sandbox's user cannot write in `/srv`.
    third = resources.add(session.id, **mount(small, "/srv/data.csv"))
    assert resources.retrieve(third.id, session_id=session.id) == third
    assert list(resources.list(session.id, limit=2)) == [first, second, third]
    resources.delete(second.id, session_id=session.id)
    assert client.beta.sessions.retrieve(session.id).resources == [first, third]
    ask(client, session.id, f"$ cat in/* {UPLOADS}/srv/data.csv >{OUTPUTS}/b.csv")
    with refused(404, "there is no resource"):
        resources.retrieve(second.id, session_id=session.id)
    with refused(404, "there is no file"):
        resources.add(session.id, **mount(large))
    with refused(404, r"resources\[1\].file_id: there is no file"):
        create(client, mount(small), mount(large))
    for path, problem in [
        ("/srv/data.csv/inside", "another of the session's resources"),
        ("../etc", "mount_path: has `..`"),
        ("/workspace", "names a folder"),
        ("/dev/shm/a", "not a place for files"),
        ("a\0", "control character"),
    ]:
        with refused(400, problem):
            resources.add(session.id, **mount(small, path))

    ask(
        client,
        session.id,
        f"$ cd {OUTPUTS}; mkdir a; cp {first.mount_path} a/é.bin; ln -s /etc/passwd link",
    )
    copy, table = outputs = list(files.list(scope_id=session.id, limit=1))
    assert (copy.filename, copy.size_bytes) == ("a/é.bin", len(content))
    assert (table.mime_type, table.scope.id) == ("text/csv", session.id)
    assert files.download(table.id).read() == b"a,b"
    assert list(files.list()) == [small]
    with refused(400, "deleting one is not supported"):
        files.delete(table.id)

    client.beta.sessions.archive(session.id)
    assert list(files.list(scope_id=session.id)) == outputs
    assert files.retrieve_metadata(copy.id) == copy
    assert files.download(copy.id).read() == content
    with refused(400, "archived"):
        resources.add(session.id, **mount(small))

    # One session's output is another's input.
    later = create(client, mount(table, "table.csv"))
    client.beta.sessions.delete(session.id)
    with refused(404, "there is no file"):
        files.download(table.id)
    assert ask(client, later.id, f"$ cat {UPLOADS}/table.csv") == "a,b"


def repositories(client, host, folder, token, commit):
    resources = client.beta.sessions.resources

    def repository(name, **fields):
        url = f"https://{host}/git/{name}.git"
        return {"type": "github_repository", "url": url, **fields}

    branch = {"type": "branch", "name": "theirs"}
    session = create(
        client,
        repository("docs", authorization_token=token, checkout=branch),
        repository(
            "lib",
            authorization_token=token,
            checkout={"type": "commit", "sha": commit},
            mount_path="/workspace/third/party",
        ),
    )
    docs, lib = session.resources
    assert (docs.mount_path, docs.checkout.name) == ("/workspace/docs", "theirs")
    assert (lib.mount_path, lib.checkout.sha) == ("/workspace/third/party", commit)
    assert ask(client, session.id, "$ cat docs/file third/party/file") == "docs\none"
    assert token not in ask(client, session.id, f"Say {token}")

    push = "$ git -C docs push -q origin HEAD:refs/heads/new 2>/dev/null; echo $?"
    pathlib.Path(folder, "token").write_text("the-second-token")
    assert ask(client, session.id, push) != "0"
    updated = resources.update(
        docs.id, session_id=session.id, authorization_token="the-second-token"
    )
    assert updated.updated_at > updated.created_at == docs.created_at
    restart()
    assert ask(client, session.id, push) == "0"
    assert "token" not in ask(client, session.id, f"{token} the-second-token")

    with refused(400, "removing one is not supported"):
        resources.delete(docs.id, session_id=session.id)
    with refused(400, "a repository outside /workspace is not supported"):
        create(client, repository("docs", mount_path="/srv/docs"))
    with refused(400, "not a full commit hash"):
        create(client, repository("docs", checkout={"type": "commit", "sha": "main"}))
    with refused(400, r"resources\[1\].authorization_token: has fewer"):
        create(client, repository("docs"), repository("lib", authorization_token="a"))
    public = create(client, repository("docs", mount_path="/workspace"))
    assert public.resources[0].mount_path == "/workspace"
    with refused(400, "a token of its own"):
        resources.update(
            public.resources[0].id, session_id=public.id, authorization_token=token
        )
    client.beta.sessions.delete(public.id)
