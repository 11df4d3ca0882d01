"""Times a tool call from inside a Python cell, with its log: code_mode.py [FOLDER OF BINARIES]"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from timing import expect, report

CALLS, WARM_UP = 1000, 100
CELL = f"""
import json, time
tools.write(file_path='f', content='x')
times = []
for _ in range({WARM_UP + CALLS}):
    start = time.perf_counter()
    text = tools.read(file_path='f')
    times.append(round(time.perf_counter() - start, 6))
    assert text.split() == ['1', 'x'], text
print(json.dumps(times))
"""


class Model(BaseHTTPRequestHandler):
    """Speaks Chat Completions: runs the cell, then answers with what it printed."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        last = json.loads(body)["messages"][-1]
        function = {"name": "python", "arguments": json.dumps({"code": CELL})}
        delta = {"tool_calls": [{"index": 0, "id": "cell", "function": function}]}
        if last["role"] == "tool":
            delta = {"content": last["content"]}
        chunk = {"choices": [{"delta": delta, "finish_reason": "stop"}]}
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        self.wfile.write(f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(binary, *flags, **variables):
    with socket.create_server(("127.0.0.1", 0)) as free:
        host, port = free.getsockname()
    command = [binary, "serve", f"--listen={host}:{port}", "--log-level=warn", *flags]
    with subprocess.Popen(command, env={"PATH": os.defpath, **variables}) as process:
        try:
            while not is_listening(host, port):
                expect(process.poll(), None)
                time.sleep(0.05)
            yield f"http://{host}:{port}"
        finally:
            process.terminate()


def is_listening(host, port):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def remove_leftovers(instance):
    for kind, listing in [("container", "-aq"), ("volume", "-q")]:
        find = [
            "docker",
            kind,
            "ls",
            listing,
            f"--filter=label=berth.instance={instance}",
        ]
        for name in subprocess.check_output(find, text=True).split():
            subprocess.check_output(["docker", kind, "rm", "--force", name])


def main(binaries):
    model = HTTPServer(("127.0.0.1", 0), Model)
    threading.Thread(target=model.serve_forever, daemon=True).start()
    instance = f"berth-bench-{uuid.uuid4().hex[:12]}"
    with contextlib.ExitStack() as stack:
        data = stack.enter_context(tempfile.TemporaryDirectory())
        stack.callback(remove_leftovers, instance)
        flags = [
            f"--data-dir={data}/sandbox",
            f"--instance={instance}",
            "--warm=0",
            "--pull=never",
        ]
        engine = {
            name: value
            for name, value in os.environ.items()
            if name.startswith("DOCKER_")
        }
        sandbox = stack.enter_context(
            serving(binaries / "berth-sandbox", *flags, **engine)
        )
        flags = [
            f"--sandbox={sandbox}",
            f"--database=sqlite://{data}/berth.db",
            "--model=openai-chat/bench",
        ]
        model_url = f"http://127.0.0.1:{model.server_port}/v1"
        server = stack.enter_context(
            serving(binaries / "berth", *flags, OPENAI_BASE_URL=model_url)
        )
        run = [binaries / "berth", "run", f"--server={server}", "--json", "Go."]
        result = json.loads(subprocess.check_output(run))
    expect(result["tool_calls"], WARM_UP + CALLS + 2)
    report(
        "`tools.read` from a cell, on SQLite", json.loads(result["output"])[WARM_UP:]
    )


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "target/release"))
