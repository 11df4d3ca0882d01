from steps import refused


def unsupported(client):
    with refused(400, "the dreams API is not supported"):
        client.beta.dreams.list()
    with refused(400, "the tunnels API is not supported"):
        client.post("/v1/tunnels/t/archive", cast_to=object)
    with refused(404, "has no GET /v1/nothing"):
        client.get("/v1/nothing", cast_to=object)
