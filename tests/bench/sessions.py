"""Times sessions through both services, on SQLite, with a model that answers at once."""

import argparse
import json
import os
import subprocess
import sys
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

from berth.sandbox.v1 import sandbox_pb2
from berth.v1 import agent_pb2, session_pb2, vault_pb2
from host import tls_host
from service import memory_mib
from stack import orchestrator
from timing import expect, note, parse_and_head, report, timed

CELL = """
import json, time
tools.write(file_path='f', content='x')
times = []
for _ in range(1100):
    start = time.perf_counter()
    text = tools.read(file_path='f')
    times.append(round(time.perf_counter() - start, 6))
    assert text.split() == ['1', 'x'], text
print(json.dumps(times))
"""

COMMANDS = """
import json, time
times = []
for _ in range(330):
    start = time.perf_counter()
    text = tools.bash(command='echo hi')
    times.append(round(time.perf_counter() - start, 6))
    assert text.strip() == 'hi', text
print(json.dumps(times))
"""

FLOOD = """
import socket, threading
def flood(listener):
    peer, block = listener.accept()[0], bytes(1 << 20)
    while True:
        peer.sendall(block)
threading.Thread(target=flood, args=[socket.create_server(('127.0.0.1', 7000))]).start()
"""

DRAIN = """
import os, socket, sys, threading, time
peer, total = socket.create_connection(('127.0.0.1', int(sys.argv[1]))), 0
def drain():
    global total
    while data := peer.recv(1 << 20):
        total += len(data)
    os._exit(1)
peer.recv(1)
print(flush=True)
start = time.perf_counter()
threading.Thread(target=drain, daemon=True).start()
sys.stdin.read()
print(total / (time.perf_counter() - start) / (1 << 20))
"""

FILL = """
import os
for n in range(5000):
    os.makedirs(f'd{n % 50}', exist_ok=True)
    open(f'd{n % 50}/{n}', 'wb').write(os.urandom(20000))
"""


REQUESTS = """
import http.client, json, os, ssl, time
trust = ssl.create_default_context()
trust.load_verify_locations(cadata=AUTHORITY)
times, kept = {}, {}
for host in ('127.0.0.1', 'localhost'):
    times[host], kept[host] = [], http.client.HTTPSConnection('127.0.0.1', 3128, context=trust)
    kept[host].set_tunnel(host, PORT)
for _ in range(1100):
    for host, expected in (('127.0.0.1', b'401'), ('localhost', b'200')):
        start = time.perf_counter()
        kept[host].request('GET', '/', headers={'x-api-key': os.environ['TOKEN']})
        answer = kept[host].getresponse().read()
        times[host].append(round(time.perf_counter() - start, 6))
        assert answer == expected, answer
print(json.dumps(list(times.values())))
"""


def obey(messages):
    """A task is a list of calls, as JSON. The answer is the last result."""
    # Berth may add a notice after a result, such as its description of the sandbox.
    for message in reversed(messages):
        if message["role"] == "tool":
            return message["content"]
        if message["role"] == "assistant":
            break
    return json.loads(messages[-1]["content"].splitlines()[-1])


def bash(command):
    return [["bash", {"command": command}]]


def nested(binaries):
    with orchestrator(binaries, obey) as berth:
        times = json.loads(berth.run("a", [["python", {"code": CELL}]]))
    report("`tools.read` from a cell, with its log", times[100:])


def forward(binaries):
    def commands():
        return json.loads(berth.run("a", [["python", {"code": COMMANDS}]]))[30:]

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with orchestrator(binaries, obey) as berth:
        report("`tools.bash` from a cell, with its log", commands())
        berth.run(
            "a",
            [["bash", {"command": f'python3 -c "{FLOOD}"', "run_in_background": True}]],
        )
        command = [
            binaries / "berth",
            "forward",
            f"--server={berth.url}",
            "a",
            "0:7000",
        ]
        with subprocess.Popen(command, **pipes) as listener:
            try:
                port = listener.stdout.readline().split()[1].split(":")[1]
                with subprocess.Popen(
                    [sys.executable, "-c", DRAIN, port], **pipes
                ) as reader:
                    expect(reader.stdout.readline(), "\n")
                    report("The same, while `berth forward` is saturated", commands())
                    note("That forward", f"{float(reader.communicate()[0]):.0f} MiB/s")
            finally:
                listener.terminate()
        spin = [sys.executable, "-c", "while True: pass"]
        spinners = [subprocess.Popen(spin) for _ in range(os.cpu_count())]
        try:
            report("The same, with no forward and a busy loop on each core", commands())
        finally:
            for spinner in spinners:
                spinner.kill()
                spinner.wait()


def fork(binaries):
    with orchestrator(binaries, obey) as berth:
        berth.run("a", [["python", {"code": FILL}]])
        berth.run("a", bash("rm d0/0"))

        def count(session):
            expect(berth.run(session, bash("ls d0 | wc -l")).split()[0], "100")

        def forked(name):
            request = session_pb2.ForkSessionRequest(
                session_id="a", new_session_id=name, turn=1
            )
            berth.api.ForkSession(request)

        def rewound(name):
            berth.api.Rewind(session_pb2.RewindRequest(session_id=name, turn=1))

        for label, go_back in [("Fork", forked), ("Rewind", rewound)]:
            alone, usable = [], []
            for name in map(str, range(5)):
                time.sleep(2)  # for the warm pool to refill
                alone.append(timed(partial(go_back, name)))
                usable.append(alone[-1] + timed(partial(count, name)))
            report(f"{label}, 5,000 files and 100 MB", alone)
            report(f"{label}, and a whole turn that lists them", usable)


def children(binaries):
    task = [["spawn_agent", {"prompt": json.dumps(bash("sleep 2; echo up"))}]] * 8
    with orchestrator(binaries, obey) as berth:

        def run(session):
            expect(berth.run(session, task)[:2], "up")

        runs = [timed(partial(run, session)) for session in "abcde"]
    report("Eight sub-agents that each sleep 2 s", runs)


def long_turn(binaries):
    steps = []

    def model(messages):
        if messages[0]["content"].startswith("You write the summary"):
            return "Counting."
        steps.append((time.perf_counter(), memory_mib(berth.process.pid)))
        return bash(f"printf %01024d {len(steps)}") if len(steps) <= 2000 else "Done."

    with orchestrator(binaries, model) as berth:
        limits = agent_pb2.Limits(max_steps=5000)
        agent = agent_pb2.Agent(agent_id="default", toolset={}, limits=limits)
        berth.agents.CreateAgent(agent_pb2.CreateAgentRequest(agent=agent))
        expect(berth.run("a", "Count."), "Done.")
    for first in (1, 501, 1001, 1501):
        span = steps[first - 1 : first + 500]
        name = f"Steps {first:,} to {first + 499:,} of one turn, in 32,000 tokens"
        report(name, [later[0] - step[0] for step, later in pairwise(span)])
        note("The orchestrator's memory by then", f"{span[-1][1]:.0f} MiB")


def secret(binaries):
    """Alternates between two kept connections to one server, of which one is to a bound host."""
    token = "the-benchmarks-token"
    with tls_host(token) as (port, authority):
        variables = {
            "SSL_CERT_FILE": str(authority),
            "BERTH_ALLOW_PRIVATE_RANGE": "127.0.0.1/32",
        }
        with orchestrator(binaries, obey, variables) as berth:
            berth.vaults.CreateVault(vault_pb2.CreateVaultRequest(vault_id="v"))
            berth.vaults.SetSecret(
                vault_pb2.SetSecretRequest(
                    vault_id="v", name="TOKEN", value=token, hosts=[f"localhost:{port}"]
                )
            )
            network = sandbox_pb2.Network(mode=sandbox_pb2.NETWORK_MODE_OPEN)
            berth.api.CreateSession(
                session_pb2.CreateSessionRequest(
                    session_id="a", vault_ids=["v"], network=network
                )
            )
            code = f"PORT, AUTHORITY = {port}, {authority.read_text()!r}\n{REQUESTS}"
            tunnelled, bound = json.loads(berth.run("a", [["python", {"code": code}]]))
    plain = report(
        "An HTTPS request on a kept connection, through a tunnel", tunnelled[100:]
    )
    added = (
        report("The same to a bound host, with its secret and its record", bound[100:])
        - plain
    )
    note("Added for a bound secret", f"{added:.2f} ms")


WORK = {
    work.__name__: work for work in (nested, forward, fork, children, long_turn, secret)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser("tests/bench/sessions", description=__doc__)
    parser.add_argument(
        "--binaries",
        type=Path,
        default="target/release",
        help="a folder with both services, instead of a build",
    )
    options = parse_and_head(parser, WORK)
    for name in options.work:
        WORK[name](options.binaries)
