"""Keys, roles and tenants on every route under /v1.

The routes are read from the server's source, so a new one is called with no change here. The
test fails if it does not know how to make the resource that a route names, or a body for it.
"""

import re
import time
from pathlib import Path

import httpx
from steps import message

SOURCE = Path(__file__).parents[3] / "orchestrator/src/edge/managed"
# Text that is in each of the owner's resources, and in no other tenant's request.
SECRET = "onlytheownerknows"
# The writes that a run key may make. It reads everything, and the rest needs an admin.
RUN_ROUTES = re.compile(r"/sessions|/files|/deployments/\{\w+\}/run$")


def routes():
    """Each method and path, as in `("GET", "/agents/{id}")`."""
    found = []
    for file in sorted(SOURCE.rglob("*.rs")):
        # Its routes refuse every call.
        if file.name == "unsupported.rs":
            continue
        source = file.read_text()
        constants = dict(re.findall(r'const (\w+): &str =\s+"(/.*)";', source))
        for call in source.split(".route(")[1:]:
            name, handlers = re.split(r";|\n}", call)[0].split(",", 1)
            path = constants.get(name.strip()) or name.split('"')[1]
            for constant, value in constants.items():
                path = path.replace(f"{{{constant}}}", value)
            methods = re.findall(r"\b(get|post|put|patch|delete)\(", handlers)
            assert methods and path.startswith("/"), f"{file}: cannot read {name}"
            found += [(method.upper(), path) for method in methods]
    assert ("POST", "/files") in found
    return found


def skill(text):
    manifest = f"---\nname: greet\ndescription: {text}\n---\n{text}\n"
    return {"files": {"files[]": ("greet/SKILL.md", manifest)}}


def body(path, text, id_of):
    """A valid request to POST to this route."""
    kind = re.sub(r"\{\w+\}", "ID", path)
    if kind in ("/skills", "/skills/ID/versions"):
        return skill(text)
    if kind == "/files":
        return {"files": {"file": (f"{text}.txt", text)}}

    def runs_on():
        return {"agent": id_of("/agents"), "environment_id": id_of("/environments")}

    bodies = {
        "/agents": lambda: {"name": text, "model": "anthropic/scripted"},
        "/agents/ID": lambda: {"name": text, "version": 1},
        "/environments": lambda: {"name": text},
        "/sessions": lambda: runs_on() | {"title": text},
        "/sessions/ID/events": lambda: {"events": [message(text)]},
        "/sessions/ID/resources": lambda: {"type": "file", "file_id": id_of("/files")},
        "/sessions/ID/resources/ID": lambda: {"authorization_token": text},
        "/vaults": lambda: {"display_name": text},
        "/vaults/ID/credentials": lambda: {
            "display_name": text,
            "auth": {
                "type": "environment_variable",
                "secret_name": "TOKEN",
                "secret_value": "a-value-that-is-never-sent",
                "networking": {"type": "limited", "allowed_hosts": ["api.test"]},
            },
        },
        "/memory_stores": lambda: {"name": text},
        "/memory_stores/ID/memories": lambda: {"path": f"/{text}.md", "content": text},
        "/memory_stores/ID/memories/ID": lambda: {"content": text},
        "/deployments": lambda: (
            runs_on() | {"name": text, "initial_events": [message(text)]}
        ),
    }
    if kind in bodies:
        return {"json": bodies[kind]()}
    # An update, or else an action such as `archive`.
    return {"json": {"metadata": {"note": text}} if kind.endswith("ID") else {}}


class Caller:
    def __init__(self, client, key, text="strangerstext"):
        headers = {"x-api-key": key} if key else {}
        self.http = httpx.Client(
            base_url=f"{client.base_url}".rstrip("/") + "/v1",
            headers=headers,
            timeout=120,
            trust_env=False,
            verify=False,
        )
        self.text = text

    def call(self, method, path, id_of):
        """Returns the status and the body. `id_of` gives the id to use in each collection."""
        url = ""
        for part in path.split("/")[1:]:
            url += "/" + (id_of(url) if part.startswith("{") else part)
        request = body(path, self.text, id_of) if method == "POST" else {}
        with self.http.stream(method, url, **request) as response:
            is_endless = "event-stream" in response.headers.get("content-type", "")
            text = "" if is_endless else response.read().decode(errors="replace")
            # Durations grow by themselves.
            return response.status_code, re.sub(r'_seconds":[-\d.e]+', "", text)


class Owner(Caller):
    """Makes one resource in each collection, when its id is first needed."""

    def __init__(self, client, key, text):
        super().__init__(client, key, text)
        self.ids = {}

    def id_of(self, collection):
        if collection not in self.ids:
            self.ids[collection] = self.make(collection)
        return self.ids[collection]

    def make(self, collection):
        if collection == "/deployment_runs":
            response = self.http.post(f"/deployments/{self.id_of('/deployments')}/run")
        elif collection.endswith(("/threads", "versions")):
            # These come with the resource above them.
            if collection.endswith("/memory_versions"):
                self.id_of(collection.replace("/memory_versions", "/memories"))
            return self.http.get(collection).json()["data"][0]["id"]
        else:
            path = re.sub(r"(/\w+)/[^/]+/", r"\1/{id}/", collection)
            response = self.http.post(collection, **body(path, self.text, self.id_of))
        assert response.is_success, f"teach `body` {collection}: {response.text}"
        return response.json()["id"]

    def unused_id_of(self, collection):
        """Like `id_of`, but the outermost id is changed so that it names nothing."""
        _, name, *rest = collection.split("/", 3)
        id = self.id_of(f"/{name}")
        if rest:
            return self.id_of(f"/{name}/{id}/{rest[1]}")
        return id[:-4] + ("0000" if id[-4:] != "0000" else "1111")


def check_keys(client, owner, revoked):
    for key in [None, revoked, "made-up"]:
        caller = Caller(client, key)
        for route in routes():
            status, text = caller.call(*route, owner.id_of)
            assert status == 401 and "API_KEY_REQUIRED" in text, (route, status, text)


def check_roles(client, owner, run, read):
    for key in [read, run]:
        caller = Caller(client, key)
        for method, path in routes():
            if method == "GET":
                status, text = caller.call(method, path, owner.id_of)
                is_right = status == 200
            elif key == run and RUN_ROUTES.match(path):
                # With ids that name nothing, so that the owner's resources stay.
                status, text = caller.call(method, path, owner.unused_id_of)
                is_right = status in (200, 404)
            else:
                status, text = caller.call(method, path, owner.id_of)
                is_right = status == 403 and "ROLE_TOO_LOW" in text
            assert is_right, (key == run, method, path, status, text)


def check_tenants(client, owner, key):
    def view():
        reads = [route for route in routes() if route[0] == "GET"]
        return {route: owner.call(*route, owner.id_of) for route in reads}

    # Wait for the turn that the deployment's run started.
    for session in owner.http.get("/sessions").json()["data"]:
        if session.get("deployment_id"):
            while (
                "session.status_idle"
                not in owner.http.get(f"/sessions/{session['id']}/events").text
            ):
                time.sleep(0.05)
    before = view()
    assert sum(SECRET in text for _, text in before.values()) >= len(before) / 2, before

    stranger = Caller(client, key)
    for route in routes():
        named = []

        def id_of(collection, named=named):
            named.append(collection)
            return owner.id_of(collection)

        status, text = stranger.call(*route, id_of)
        assert status == (404 if named else 200), (route, status, text)
        assert SECRET not in text, (route, text)
        if named:
            _, absent = stranger.call(*route, owner.unused_id_of)
            reasons = [re.findall(r'"reason":"\w+"', it) for it in (text, absent)]
            assert reasons[0] == reasons[1], f"{route} tells that an id is in use"

    # Nor is a resource reached through a parent that the stranger does own.
    stranger = Owner(client, key, "strangerstext")

    def mixed_id_of(collection):
        is_outermost = collection.count("/") == 1
        return (stranger.id_of if is_outermost else owner.unused_id_of)(collection)

    for method, path in routes():
        # Versions of skills are numbered, so both tenants have the same ones.
        if path.count("{") > 1 and not path.startswith("/skills"):
            status, text = stranger.call(method, path, mixed_id_of)
            assert status == 404 and SECRET not in text, (method, path, status, text)

    for route, answer in view().items():
        assert answer == before[route], (route, answer, before[route])


def check(client, admin, run, read, revoked, stranger):
    owner = Owner(client, admin, SECRET)
    check_keys(client, owner, revoked)
    check_roles(client, owner, run, read)
    check_tenants(client, owner, stranger)
