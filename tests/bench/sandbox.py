"""The sandbox benchmark. Run it through tests/bench/sandbox. Every result is checked."""

import argparse
import filecmp
import os
import signal
import subprocess
import tempfile
import time

import docker
import peers
from berth.sandbox.v1 import execution_pb2, files_pb2, sandbox_pb2
from service import berth, memory_mib
from snapshots import layer, snapshot
from timing import alternate, expect, measure, note, parse_and_head, timed

MIB = 1 << 20


def command(options):
    with berth(options.binary) as service:
        sandbox = service.create()
        ours = measure(
            "`echo hi`: Berth",
            3000,
            lambda: expect(service.sh(sandbox, "echo hi"), "hi\n"),
        )
    with peers.container() as box:
        theirs = [
            measure(
                "`docker exec`",
                100,
                lambda: expect(peers.docker_exec(box, "echo hi"), "hi\n"),
            )
        ]
    for name, peer in (
        ("llm-sandbox", peers.llm_sandbox()),
        ("SWE-ReX", peers.swe_rex(options.swe_rex)),
    ):
        with peer as run:
            theirs.append(
                measure(name, 50, lambda run=run: expect(run("echo hi").strip(), "hi"))
            )
    note("Command, against the best peer", f"{min(theirs) / ours:.1f} times as fast")


def cell(options):
    with berth(options.binary) as service:
        request = execution_pb2.RunPythonRequest(
            sandbox_id=service.create(), code="6 * 7"
        )
        ours = measure(
            "`6 * 7`: Berth",
            3000,
            lambda: expect(service.api.RunPython(request).result, "42"),
        )
    with peers.jupyter() as run:
        theirs = measure("Jupyter kernel", 1000, lambda: expect(run("6 * 7"), "42"))
    note("Python cell", f"{theirs / ours:.1f} times as fast")


def create(options):
    engine = docker.from_env()

    def with_berth(service, warm):
        service.wait_for_warm(warm)
        start = time.perf_counter()
        sandbox = service.create()
        expect(service.sh(sandbox, "echo hi"), "hi\n")
        took = time.perf_counter() - start
        service.delete(sandbox)
        service.wait_for_warm(warm)
        return took

    def with_docker():
        start = time.perf_counter()
        box = peers.start_container(engine)
        try:
            expect(peers.docker_exec(box, "echo hi"), "hi\n")
            return time.perf_counter() - start
        finally:
            box.remove(force=True)

    with berth(options.binary, warm=2) as pooled, berth(options.binary) as unpooled:
        contenders = {
            "Create and `echo hi`: Berth, warm": lambda: with_berth(pooled, 2),
            "Berth, cold": lambda: with_berth(unpooled, 0),
            "Docker's create, start and exec": with_docker,
        }
        warm, cold, theirs = alternate(20, contenders)
    note("Warm create", f"{theirs / warm:.1f} times as fast")
    note("Cold create", f"{cold / theirs:.2f} times as long")


def transfer(options):
    with (
        berth(options.binary) as service,
        peers.container() as box,
        tempfile.TemporaryDirectory() as folder,
    ):
        sandbox, original, copy = (
            service.create(),
            f"{folder}/original",
            f"{folder}/copy",
        )
        with open(original, "wb") as file:
            file.writelines(os.urandom(MIB) for _ in range(256))

        def pieces():
            yield files_pb2.UploadRequest(sandbox_id=sandbox, path="file")
            with open(original, "rb") as file:
                while data := file.read(MIB):
                    yield files_pb2.UploadRequest(data=data)

        def download():
            request = files_pb2.DownloadRequest(sandbox_id=sandbox, path="file")
            with open(copy, "wb") as file:
                file.writelines(piece.data for piece in service.api.Download(request))

        def docker_cp(source, target):
            subprocess.run(["docker", "cp", "--quiet", source, target], check=True)

        def checked(copy_out, remove):
            took = timed(copy_out)
            expect(filecmp.cmp(original, copy, shallow=False), True)
            os.remove(copy)
            remove()
            return took

        # On a volume, as Berth's workspace is, and not in the container's slower top layer.
        inside = f"{box.id}:{peers.VOLUME}/file"
        before = memory_mib(service.process.pid)
        contenders = {
            "256 MiB in: Berth": lambda: timed(lambda: service.api.Upload(pieces())),
            "256 MiB out: Berth": lambda: checked(
                download, lambda: service.sh(sandbox, "rm file")
            ),
            "`docker cp` in": lambda: timed(lambda: docker_cp(original, inside)),
            "`docker cp` out": lambda: checked(
                lambda: docker_cp(inside, copy),
                lambda: peers.docker_exec(box, f"rm {peers.VOLUME}/file"),
            ),
        }
        ours_in, ours_out, theirs_in, theirs_out = alternate(5, contenders)
        note("File in", f"{ours_in / theirs_in:.2f} times as long")
        note("File out", f"{ours_out / theirs_out:.2f} times as long")
        note(
            "The service's peak growth",
            f"{memory_mib(service.process.pid, 'VmHWM') - before:.1f} MiB",
        )


def floors(options):
    """Measures the share of the times above that is spent in the client and the engine."""
    with berth(options.binary) as service:
        request = sandbox_pb2.GetSandboxRequest(sandbox_id=service.create())
        measure(
            "A call that ends at the service",
            3000,
            lambda: service.api.GetSandbox(request),
        )
    with peers.attached_stream() as exchange:
        measure("Bare attached stream, there and back", 3000, lambda: exchange(b"", 1))
        data = bytes(256 * MIB)
        measure("Bare attached stream, 256 MiB in", 5, lambda: exchange(data, 1))
        measure(
            "Bare attached stream, 256 MiB out", 5, lambda: exchange(b"", len(data))
        )


def memory(options):
    with berth(options.binary) as service:
        for _ in range(100):
            expect(service.sh(service.create(), "echo hi"), "hi\n")
        guests = [
            memory_mib(each.attrs["State"]["Pid"]) for each in service.containers()
        ]
        note("The largest of 100 guests", f"{max(guests):.1f} MiB")
        note(
            "The service, with 100 sandboxes",
            f"{memory_mib(service.process.pid):.1f} MiB",
        )


def main():
    works = {
        work.__name__: work
        for work in (command, cell, create, transfer, snapshot, layer, floors, memory)
    }
    parser = argparse.ArgumentParser("tests/bench/sandbox", description=__doc__)
    parser.add_argument(
        "--binary",
        default="target/release/berth-sandbox",
        help="the service to measure, instead of a build",
    )
    # SWE-ReX's packages for the image's Python, which the wrapper installs.
    parser.add_argument("--swe-rex", required=True, help=argparse.SUPPRESS)
    options = parse_and_head(parser, works)
    # Treat SIGTERM like Ctrl-C, so that the containers are removed either way.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for name in options.work:
        works[name](options)


if __name__ == "__main__":
    main()
