"""Starts an orchestrator for the benchmark, with its sandbox service and a scripted model."""

import contextlib
import json
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from berth.v1 import agent_pb2_grpc, session_pb2, session_pb2_grpc, vault_pb2_grpc
from service import berth, free_address
from timing import expect


class Orchestrator:
    def __init__(self, channel, process, address):
        self.url = f"http://{address}"
        self.api = session_pb2_grpc.SessionServiceStub(channel)
        self.agents = agent_pb2_grpc.AgentServiceStub(channel)
        self.vaults = vault_pb2_grpc.VaultServiceStub(channel)
        self.process = process

    def run(self, session, task):
        request = session_pb2.RunTaskRequest(session_id=session, task=json.dumps(task))
        answer = self.api.RunTask(request)
        expect(answer.error, "")
        return answer.output


class Model(BaseHTTPRequestHandler):
    """Speaks Chat Completions. The script returns a text, or a list of calls."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        reply = self.server.script(json.loads(body)["messages"])
        delta = {"content": reply}
        if isinstance(reply, list):
            functions = [{"name": n, "arguments": json.dumps(a)} for n, a in reply]
            calls = [{"index": i, "function": f} for i, f in enumerate(functions)]
            delta = {"tool_calls": calls}
        chunk = {"choices": [{"delta": delta, "finish_reason": "stop"}]}
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        self.wfile.write(f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode())

    def log_message(self, *_):
        pass


class ModelServer(ThreadingHTTPServer):
    request_queue_size = 128


@contextlib.contextmanager
def orchestrator(binaries, script, sandbox_variables=None):
    model = ModelServer(("127.0.0.1", 0), Model)
    model.script = script
    threading.Thread(target=model.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{model.server_port}/v1"
    with berth(
        binaries / "berth-sandbox", warm=2, variables=sandbox_variables
    ) as sandbox:
        sandbox.wait_for_warm(2)
        address = free_address()
        command = [
            binaries / "berth",
            "serve",
            f"--listen={address}",
            f"--sandbox=http://{sandbox.address}",
            f"--database=sqlite://{sandbox.data}/berth.db",
            "--model=openai-chat/bench",
            "--log-level=warn",
        ]
        variables = {"PATH": os.defpath, "OPENAI_BASE_URL": url}
        with (
            subprocess.Popen(command, env=variables) as process,
            grpc.insecure_channel(address) as channel,
        ):
            try:
                grpc.channel_ready_future(channel).result(timeout=60)
                yield Orchestrator(channel, process, address)
            finally:
                process.terminate()
                model.shutdown()
