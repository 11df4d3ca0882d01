import httpx2
from steps import message, refused


def unsupported(client):
    with refused(400, "the dreams API is not supported"):
        client.beta.dreams.list()
    with refused(400, "the tunnels API is not supported"):
        client.post("/v1/tunnels/t/archive", cast_to=object)
    with refused(400, "workspace_id"):
        client.beta.agents.list(workspace_id="wrkspc_1")
    with refused(404, "has no GET /v1/nothing"):
        client.get("/v1/nothing", cast_to=object)


class BrokenBody(httpx2.SyncByteStream):
    def __iter__(self):
        raise httpx2.ReadError("lost")


class Network(httpx2.HTTPTransport):
    """Loses the next request, or its response or body, as often as it is told to."""

    lose_requests = lose_responses = lose_bodies = 0

    def handle_request(self, request):
        if self.lose_requests:
            self.lose_requests -= 1
            raise httpx2.ConnectError("lost")
        response = super().handle_request(request)
        if self.lose_responses:
            self.lose_responses -= 1
            response.close()
            raise httpx2.ReadError("lost")
        if self.lose_bodies:
            self.lose_bodies -= 1
            response.close()
            return httpx2.Response(200, headers=response.headers, stream=BrokenBody())
        return response


def no_work_twice(client, session_id):
    network = Network()
    flaky = client.with_options(http_client=httpx2.Client(transport=network))
    sessions = flaky.beta.sessions
    first = sessions.retrieve(session_id)

    def messages(session_id):
        return list(sessions.events.list(session_id, types=["user.message"]))

    # A message arrives, another has its answer lost twice, and a third is lost itself.
    sent = []
    for text, network.lose_requests, network.lose_responses in [
        ("again", 0, 0),
        ("again", 0, 2),
        ("other", 1, 0),
    ]:
        sent += sessions.events.send(session_id, events=[message(text)]).data
    assert len({event.id for event in sent}) == 3
    assert [event.id for event in messages(session_id)] == [event.id for event in sent]

    # The cookie of an answer arrives before its body.
    network.lose_bodies = 1
    with refused(409, "this is a retry"):
        sessions.events.send(session_id, events=[message("cut off")])
    assert len(messages(session_id)) == 4

    def create(sessions):
        return sessions.create(
            agent=first.agent.id,
            environment_id=first.environment_id,
            initial_events=[message("start")],
        ).id

    made = []
    for network.lose_requests, network.lose_responses in [(1, 0), (0, 1)]:
        made.append(create(sessions))
    assert [len(messages(session_id)) for session_id in made] == [1, 1]

    # With no cookie, a retry cannot be told from that of the identical request before it.
    network = Network()
    network.lose_requests = 1
    stranger = client.with_options(http_client=httpx2.Client(transport=network))
    with refused(409, "this is a retry"):
        create(stranger.beta.sessions)
    listed = [session.id for session in sessions.list(agent_id=first.agent.id)]
    assert sorted(listed) == sorted([session_id, *made])
