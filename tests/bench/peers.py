"""The sandboxes that Berth is compared with. All use Berth's image and default limits."""

import asyncio
import contextlib
import logging
import os
import struct
import tempfile
import time
import uuid

import docker

IMAGE = "berth-base"
VOLUME = "/data"
LIMITS = {"mem_limit": "1g", "pids_limit": 512, "nano_cpus": 10**9}


def start_container(engine, **more):
    container = engine.containers.create(
        IMAGE, ["sleep", "infinity"], network_mode="none", **LIMITS, **more
    )
    container.start()
    return container


def docker_exec(container, command):
    """Two requests. Asking for the exit code as well would take a third."""
    api = container.client.api
    return api.exec_start(api.exec_create(container.id, ["sh", "-c", command])).decode()


@contextlib.contextmanager
def container():
    started = start_container(
        docker.from_env(), mounts=[docker.types.Mount(VOLUME, None)]
    )
    try:
        yield started
    finally:
        started.remove(force=True, v=True)


# Each input line says how many bytes to read and to write. Its pipe is as large as the guest's.
RELAY = """
import fcntl, os, sys
fcntl.fcntl(0, fcntl.F_SETPIPE_SZ, 1 << 18)
piece = bytes(1 << 18)
for line in sys.stdin.buffer:
    take, give = map(int, line.split())
    while take:
        take -= len(sys.stdin.buffer.read1(min(take, len(piece))))
    while give:
        give -= os.write(1, piece[:give])
"""


@contextlib.contextmanager
def attached_stream():
    """The engine's relay of a container's input and output, with nothing of Berth's at either end."""
    box = docker.from_env().containers.create(
        IMAGE,
        ["python3", "-c", RELAY],
        stdin_open=True,
        network_mode="none",
        log_config={"type": "none"},
        **LIMITS,
    )
    try:
        box.start()
        attached = box.attach_socket(params={"stdin": 1, "stdout": 1, "stream": 1})
        stream = attached._sock
        with stream.makefile("rb", 1 << 20) as output:

            def exchange(data, wanted):
                stream.sendall(b"%d %d\n" % (len(data), wanted))
                if data:
                    stream.sendall(data)
                while wanted:
                    (length,) = struct.unpack(">4xI", output.read(8))
                    wanted -= len(output.read(length))

            yield exchange
    finally:
        box.remove(force=True)


@contextlib.contextmanager
def llm_sandbox():
    from llm_sandbox import SandboxSession

    settings = {"network_mode": "none", **LIMITS}
    with SandboxSession(
        image=IMAGE,
        keep_template=True,
        skip_environment_setup=True,
        runtime_configs=settings,
    ) as session:
        yield lambda command: session.execute_command(command).stdout


@contextlib.contextmanager
def swe_rex(packages):
    """Its own deployment publishes a port on every interface, so this starts the server itself."""
    from swerex.runtime.abstract import BashAction, CreateBashSessionRequest
    from swerex.runtime.remote import RemoteRuntime

    logging.disable(logging.ERROR)
    engine, token = docker.from_env(), uuid.uuid4().hex
    with contextlib.ExitStack() as stack:
        network = engine.networks.create(f"berth-bench-{token[:12]}")
        stack.callback(network.remove)
        server = engine.containers.create(
            IMAGE,
            ["python3", "-m", "swerex", "--auth-token", token],
            environment={"PYTHONPATH": "/swe-rex"},
            volumes={packages: {"bind": "/swe-rex", "mode": "ro"}},
            network=network.name,
            ports={"8000/tcp": ("127.0.0.1", None)},
            **LIMITS,
        )
        stack.callback(server.remove, force=True)
        server.start()
        server.reload()
        port = int(server.ports["8000/tcp"][0]["HostPort"])
        runtime = RemoteRuntime(auth_token=token, port=port, timeout=30)
        run = stack.enter_context(asyncio.Runner()).run
        deadline = time.monotonic() + 60
        while not run(runtime.is_alive()):
            if time.monotonic() > deadline:
                raise TimeoutError(f"SWE-ReX did not start: {server.logs().decode()}")
            time.sleep(0.2)
        run(runtime.create_session(CreateBashSessionRequest()))
        yield (
            lambda command: (
                run(runtime.run_in_session(BashAction(command=command))).output
            )
        )


@contextlib.contextmanager
def jupyter():
    from jupyter_client import KernelManager

    with tempfile.TemporaryDirectory() as folder:
        kernel = KernelManager(transport="ipc", ip=f"{folder}/kernel")
        kernel.start_kernel(env={**os.environ, "IPYTHONDIR": folder})
        client = kernel.blocking_client()

        def run(code):
            messages = []
            client.execute_interactive(
                code, store_history=False, output_hook=messages.append
            )
            results = (m for m in messages if m["msg_type"] == "execute_result")
            return next(results)["content"]["data"]["text/plain"]

        try:
            client.start_channels()
            client.wait_for_ready(timeout=60)
            yield run
        finally:
            client.stop_channels()
            kernel.shutdown_kernel(now=True)
