"""An HTTPS server on the loopback that answers at once, with whether it got the token."""

import contextlib
import ssl
import subprocess
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        body = b"200" if self.headers["x-api-key"] == self.server.token else b"401"
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\n" + body)


def issue(folder, name, options):
    command = (
        "openssl req -x509 -config /dev/null -newkey ec -pkeyopt ec_paramgen_curve:P-256 "
        f"-nodes -subj /CN={name} -out {name}.crt -keyout {name}.key {options}"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)


@contextlib.contextmanager
def tls_host(token):
    """Yields the port, and the file of the authority that signed its certificate."""
    with tempfile.TemporaryDirectory() as folder:
        issue(folder, "ca", "-addext basicConstraints=critical,CA:TRUE")
        names = "subjectAltName=DNS:localhost,IP:127.0.0.1"
        issue(folder, "host", f"-CA ca.crt -CAkey ca.key -addext {names}")
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(f"{folder}/host.crt", f"{folder}/host.key")
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.token = token
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_port, Path(folder, "ca.crt")
        finally:
            server.shutdown()
