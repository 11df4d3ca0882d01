"""Starts a berth-sandbox for the benchmark, and calls it through plain grpcio stubs."""

import contextlib
import os
import re
import socket
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

import docker
import grpc
from berth.sandbox.v1 import (
    execution_pb2,
    node_pb2,
    sandbox_pb2,
    service_pb2_grpc,
    snapshot_pb2,
)


def memory_mib(pid, field="VmRSS"):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) / 1024


class Berth:
    def __init__(self, api, address, process, instance, data):
        self.api, self.address, self.process = api, address, process
        self.instance, self.data = instance, data

    def create(self, **fields):
        request = sandbox_pb2.CreateSandboxRequest(**fields)
        return self.api.CreateSandbox(request).sandbox.sandbox_id

    def snapshot(self, sandbox):
        request = snapshot_pb2.SnapshotSandboxRequest(sandbox_id=sandbox)
        return self.api.SnapshotSandbox(request).snapshot.snapshot_id

    def stored_bytes(self):
        files = (self.data / "snapshots").rglob("*")
        return sum(path.stat().st_size for path in files if path.is_file())

    def delete(self, sandbox):
        self.api.DeleteSandbox(sandbox_pb2.DeleteSandboxRequest(sandbox_id=sandbox))

    def sh(self, sandbox, command):
        result = self.api.Exec(
            execution_pb2.ExecRequest(sandbox_id=sandbox, command=command)
        )
        if result.exit_code:
            raise AssertionError(f"{command}: {result}")
        return result.stdout

    def wait_for_warm(self, count):
        while self.api.GetNode(node_pb2.GetNodeRequest()).node.warm_containers < count:
            time.sleep(0.05)

    def containers(self):
        label = {"label": f"berth.instance={self.instance}"}
        return docker.from_env().containers.list(
            all=True, filters=label, ignore_removed=True
        )


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


@contextlib.contextmanager
def berth(binary, warm=0, variables=None):
    address = free_address()
    instance = f"berth-bench-{uuid.uuid4().hex[:12]}"
    with (
        tempfile.TemporaryDirectory() as data,
        grpc.insecure_channel(address) as channel,
    ):
        flags = {
            "listen": address,
            "data-dir": data,
            "instance": instance,
            "warm": warm,
        }
        command = [
            binary,
            "serve",
            *(f"--{name}={value}" for name, value in flags.items()),
        ]
        with open(f"{data}/log", "w") as log:
            process = subprocess.Popen(
                [*command, "--pull=never"],
                stdout=log,
                stderr=log,
                env=os.environ | (variables or {}),
            )
        service = Berth(
            service_pb2_grpc.SandboxServiceStub(channel),
            address,
            process,
            instance,
            Path(data),
        )
        try:
            grpc.channel_ready_future(channel).result(timeout=60)
            yield service
        finally:
            process.terminate()
            process.wait()
            for container in service.containers():
                container.remove(force=True)
            label = {"label": f"berth.instance={instance}"}
            for volume in docker.from_env().volumes.list(filters=label):
                volume.remove()
