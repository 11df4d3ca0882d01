import os

from steps import refused, restart


def post_form(client, parts):
    return client.post(
        "/v1/files",
        cast_to=object,
        files=parts,
        options={"headers": {"Content-Type": "multipart/form-data"}},
    )


def stored(client):
    files = client.beta.files
    content = os.urandom(5 * 2**20 + 1)
    large = files.upload(file=("some/folder/ré sumé.pdf", content))
    assert (large.filename, large.mime_type) == ("ré sumé.pdf", "application/pdf")
    assert (large.size_bytes, large.expires_at, large.scope) == (
        len(content),
        None,
        None,
    )
    empty = files.upload(file=("", b"", "text/plain"), expires_in_seconds=3600)
    assert empty.filename == "unnamed.txt"
    assert (empty.expires_at - empty.created_at).total_seconds() == 3600
    page = files.upload(file=("page.html", b"<script>alert(1)</script>"))

    restart()
    assert files.download(large.id).read() == content
    assert files.download(empty.id).read() == b""
    assert files.retrieve_metadata(large.id) == large
    assert list(files.list(limit=2)) == [page, empty, large]
    assert list(files.list(ids=[large.id, "file_0", "?", page.id])) == [page, large]

    headers = files.download(page.id).headers
    assert headers["content-type"] == "application/octet-stream"
    assert headers["content-disposition"] == "attachment; filename*=UTF-8''page.html"
    assert headers["x-content-type-options"] == "nosniff"
    assert "sandbox" in headers["content-security-policy"]

    assert files.delete(large.id).type == "file_deleted"
    for call in [files.retrieve_metadata, files.download, files.delete]:
        with refused(404, "there is no file"):
            call(large.id)

    with refused(400, "expires_in_seconds: must be a number from 3600"):
        files.upload(file=b"a", expires_in_seconds=1)
    with refused(400, "file: is sent twice"):
        post_form(client, [("file", ("a", b"a")), ("file", ("b", b"b"))])
    with refused(400, "unknown field `purpose`"):
        post_form(client, [("file", ("a", b"a")), ("purpose", (None, b"b"))])
    with refused(400, "body: "):
        client.post("/v1/files", cast_to=object, body={})
    with refused(400, "ids: cannot be used with limit"):
        files.list(ids=[page.id], limit=1)
    with refused(400, "limit: is 0"):
        files.list(limit=0)
    assert list(files.list()) == [page, empty]
