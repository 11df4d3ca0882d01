"""The parts of the sandbox benchmark that save and restore files."""

import contextlib
import io
import subprocess
import tempfile
from pathlib import Path

import docker
from berth.sandbox.v1 import files_pb2, snapshot_pb2
from service import berth
from timing import expect, note, report, timed


def make_files(count, size):
    """A command that fills the current folder, with 100 files in each subfolder."""
    write = f'open(f"d{{n // 100}}/f{{n}}", "wb").write(os.urandom({size}))'
    folder = 'os.makedirs(f"d{n // 100}", exist_ok=True)'
    return f"python3 -c 'import os; [({folder}, {write}) for n in range({count})]'"


def change_and_save(service, sandbox, name, path="d0/f0"):
    """Changes one file before each of 20 snapshots. Returns each one's id and checksum."""
    saved, sums, times = [], [], []
    service.snapshot(sandbox)
    before = service.stored_bytes()
    for _ in range(20):
        change = f"head -c 20000 /dev/urandom > {path}; cksum {path}"
        sums.append(service.sh(sandbox, change))
        times.append(timed(lambda: saved.append(service.snapshot(sandbox))))
    report(name, times)
    each = (service.stored_bytes() - before) / len(times)
    note("Stored for each", f"{each / 1000:.0f} kB")
    return list(zip(saved, sums))


def snapshot(options):
    with berth(options.binary) as service:
        sandbox = service.create()
        service.sh(sandbox, make_files(5000, 20_000))
        saved = change_and_save(service, sandbox, "Snapshot, 1 file of 5,000 changed")

        def restore(snapshot_id):
            request = snapshot_pb2.RestoreSandboxRequest(
                sandbox_id=sandbox, snapshot_id=snapshot_id
            )
            return timed(lambda: service.api.RestoreSandbox(request))

        for name, damage in (
            ("1 file differs", "true"),
            ("all 5,000 are gone", "rm -r d*"),
        ):
            restores = []
            for snapshot_id, checksum in saved[:5]:
                service.sh(sandbox, damage)
                restores.append(restore(snapshot_id))
                state = service.sh(sandbox, "cksum d0/f0; find . -type f | wc -l")
                expect(state, f"{checksum}5000\n")
            report(f"Restore, {name}", restores)


@contextlib.contextmanager
def large_image():
    images = docker.from_env().images
    dockerfile = f"FROM berth-base\nWORKDIR /app\nRUN {make_files(100_000, 100)}"
    image, _ = images.build(
        fileobj=io.BytesIO(dockerfile.encode()),
        network_mode="none",
        container_limits={"memory": 1 << 30},
        forcerm=True,
    )
    try:
        yield image.id
    finally:
        images.remove(image.id)


def small_package():
    with tempfile.TemporaryDirectory() as folder:
        download = ["apt-get", "download", "-qq", "hello"]
        subprocess.run(download, cwd=folder, check=True)
        return next(Path(folder).iterdir()).read_bytes()


def layer(options):
    """Saves changes to the image's own files, and checks each in a new sandbox."""
    with large_image() as image, berth(options.binary) as service:
        fields = {"image": image, "user": "root", "workdir": "/app"}
        module = "/usr/lib/python3/dist-packages/pandas/core/frame.py"
        name = "Snapshot, 1 file of pandas changed in an image of over 100,000"
        change_and_save(service, service.create(**fields), name, module)

        sandbox = service.create(**fields)
        name = "The same, for a file below a folder with 1,000 subfolders"
        snapshot_id, checksum = change_and_save(service, sandbox, name)[-1]
        copy = service.create(snapshot_id=snapshot_id)
        expect(service.sh(copy, "cksum d0/f0"), checksum)

        upload = files_pb2.WriteFileRequest(
            sandbox_id=sandbox, path="/tmp/hello.deb", data=small_package()
        )
        service.api.WriteFile(upload)
        service.snapshot(sandbox)
        before, saved = service.stored_bytes(), []
        service.sh(sandbox, "touch /tmp/start; apt-get install -y /tmp/hello.deb")
        took = timed(lambda: saved.append(service.snapshot(sandbox)))
        report("Snapshot after `apt-get install hello`", [took])
        find = "find / -xdev -type f -cnewer /tmp/start -printf '%s '"
        changed = sum(map(int, service.sh(sandbox, find).split()))
        stored = service.stored_bytes() - before
        note("Changed; stored", f"{changed / 1000:.0f} kB; {stored / 1000:.0f} kB")
        copy = service.create(snapshot_id=saved[0])
        expect(service.sh(copy, "hello"), "Hello, world!\n")
