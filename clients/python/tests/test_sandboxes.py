import os

import pytest

import berth


def test_a_uid_may_be_a_number_and_other_types_are_named(sandbox):
    assert sandbox.exec("id -u", user=0).stdout == "0\n"
    with pytest.raises(TypeError, match="command takes text, not 1"):
        sandbox.exec(["echo", 1])
    with pytest.raises(TypeError, match="env takes text, not 1"):
        sandbox.exec(["env"], env={"N": 1})


def test_commands_cells_and_processes(sandbox):
    sandbox.exec("cd /tmp")
    assert sandbox.exec("pwd; cat", stdin="in").stdout == "/tmp\nin"
    assert sandbox.exec("pwd", shell="other").stdout == "/workspace\n"
    assert sandbox.exec("sleep 600", timeout=0.1).timed_out
    sandbox.python("x = 6")
    assert sandbox.python("x * 7").result == "42"
    assert sandbox.python("x", interpreter="other").error.name == "NameError"

    upper = sandbox.start("tr a-z A-Z", open_stdin=True).execution_id
    sandbox.write_input(upper, "quiet", close=True)
    assert b"".join(update.stdout.data for update in sandbox.follow(upper)) == b"QUIET"
    first, second = (sandbox.start("sleep 600").execution_id for _ in "12")
    sandbox.signal(first, "KILL")
    sandbox.cancel(second)
    assert list(sandbox.follow(first))[-1].exec.exit_code == 137
    assert list(sandbox.follow(second))[-1].exec.cancelled
    assert {it.execution_id for it in sandbox.processes()} == {upper, first, second}


def test_files_and_folders_go_both_ways(sandbox, tmp_path):
    big = os.urandom(5 << 20)
    (tmp_path / "data/inner").mkdir(parents=True)
    (tmp_path / "data/inner/big").write_bytes(big)
    (tmp_path / "empty").touch()
    sandbox.upload(tmp_path / "data")
    sandbox.upload(tmp_path / "empty", "data/empty")
    sandbox.exec(f"ln -s {tmp_path} data/door")
    sandbox.download_folder("data", tmp_path / "copy")
    assert sorted(os.listdir(tmp_path / "copy")) == ["empty", "inner"]
    assert (tmp_path / "copy/inner/big").read_bytes() == big

    sandbox.download("data/inner/big", tmp_path / "big")
    with pytest.raises(berth.Error, match="NOT_FOUND"):
        sandbox.download("missing", tmp_path / "big")
    assert (tmp_path / "big").read_bytes() == big
    with pytest.raises(FileNotFoundError):
        sandbox.upload(tmp_path / "missing")

    sandbox.remove("data", recursive=True)
    sandbox.write("a.txt", "one two")
    assert sandbox.edit("a.txt", "two", "three") == 1
    sandbox.move("a.txt", "b.txt")
    assert list(sandbox.list_files()) == [sandbox.stat("b.txt")]
    assert sandbox.glob("*.txt").paths == ["/workspace/b.txt"]
    assert sandbox.grep("thr").matches[0].line == "one three"


def test_a_download_brings_all_that_can_be_read(sandbox, tmp_path, caplog):
    sandbox.exec("touch a locked z; chmod 0 locked")
    with pytest.raises(berth.Error, match="cannot read /workspace/locked"):
        sandbox.download_folder(".", tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["a", "z"]
    assert "/workspace/locked was left out" in caplog.text


def test_a_stream_with_a_gap_is_an_error(sandbox):
    command = "head -c 5000000 /dev/zero"
    updates = sandbox.stream(command, execution_id="big")
    assert sum(len(update.stdout.data) for update in updates) == 5_000_000
    with pytest.raises(berth.Error, match="DATA_LOSS"):
        list(sandbox.stream(command, execution_id="big"))


def test_files_are_kept_by_parking_snapshots_and_forks(connect, sandboxes, sandbox):
    sandbox.write("note", "first")
    snapshot = sandbox.snapshot(lifetime=600).snapshot_id
    same = sandbox.snapshot(unless_same_as=snapshot, verify=True)
    assert same == sandboxes.check_snapshot(snapshot)
    sandbox.write("note", "second")
    fork = sandbox.fork()
    sandbox.restore(snapshot)
    sandboxes.delete_snapshot(snapshot)
    sandboxes.sandbox(sandbox.id).park()
    assert (sandbox.exec("cat note").stdout, fork.read("note")) == ("first", b"second")
    assert fork.id in [it.sandbox_id for it in sandboxes.list_sandboxes()]
    assert list(connect("Sandboxes", tenant="another").list_sandboxes()) == []
    fork.delete()
    with pytest.raises(berth.Error) as gone:
        fork.info()
    assert gone.value.reason == "SANDBOX_NOT_FOUND"


def test_a_command_and_a_stream_survive_a_restart(sandbox, gate_in, restart, in_background):
    gate = gate_in(sandbox)
    command = in_background(sandbox.exec, gate.command, timeout=600)
    gate.wait_until_reached()
    stream = sandbox.stream(gate.command, shell="other", timeout=600)
    assert next(stream).stdout.data == b"before\n"
    restart("sandbox")
    gate.open()
    assert command.result().stdout == "before\nafter\n"
    assert b"".join(update.stdout.data for update in stream) == b"after\n"
    assert gate.runs() == 2


def test_a_retry_runs_nothing_in_a_new_container(sandbox, gate_in, restart, in_background):
    gate = gate_in(sandbox)
    command = in_background(sandbox.exec, gate.command, timeout=600)
    gate.wait_until_reached()
    restart("sandbox without its containers")
    assert command.exception().reason == "OUTCOME_UNKNOWN"
    assert sandbox.exec("cat runs").stdout == "ran\n"


def test_a_repeated_execution_id_never_runs_on_another_boot(sandbox):
    sandbox.exec("echo x >> runs", execution_id="once")
    sandbox.park()
    for _ in "12":
        with pytest.raises(berth.Error, match="may or may not have run"):
            sandbox.exec("echo x >> runs", execution_id="once")
    assert sandbox.exec("cat runs", execution_id="other").stdout == "x\n"
