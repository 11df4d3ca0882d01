"""Runs Inspect AI's own self-check, and the guide's task, on the installed provider."""

import re
import subprocess
import sys
from pathlib import Path

import anyio
import pytest
from inspect_ai.util._sandbox import self_check
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv

import berth
from berth.inspect import BerthConfig

GUIDE = Path(__file__).resolve().parents[3] / "docs/guides/benchmarks.md"
# Most of their time is spent waiting, so they run beside the others.
SLOW = [name for name in self_check.__all__ if "timeout" in name]


def in_sandbox(config, work):
    async def run():
        provider = registry_find_sandboxenv("berth")
        await provider.task_init("test", config)
        environments = await provider.sample_init("test", config, {})
        try:
            return await work(environments["default"])
        finally:
            await provider.sample_cleanup("test", config, environments, False)
            await provider.task_cleanup("test", config, True)

    return anyio.run(run)


def test_the_self_check_passes_in_full():
    passed = []

    async def check(sandbox, names):
        for name in names:
            await getattr(self_check, name)(sandbox)
            passed.append(name)

    async def work(sandbox):
        async with anyio.create_task_group() as group:
            for name in SLOW:
                group.start_soon(check, sandbox, [name])
            await check(sandbox, [name for name in self_check.__all__ if name not in SLOW])

    in_sandbox(None, work)
    assert len(passed) == len(self_check.__all__) == 50


def test_a_cancelled_command_is_killed():
    async def work(sandbox):
        async with anyio.create_task_group() as group:
            group.start_soon(sandbox.exec, ["sh", "-c", "echo $$ >pid; exec sleep 1000"])
            await sandbox.exec(["sh", "-c", "until [ -s pid ]; do sleep 0.01; done"], timeout=60)
            group.cancel_scope.cancel()
        assert not (await sandbox.exec(["sh", "-c", "kill -0 $(cat pid)"])).success
        missing = await sandbox.exec(["ls"], cwd="missing")
        assert missing.returncode == 1 and "missing" in missing.stderr

    in_sandbox("berth-base", work)


def test_the_tools_use_the_python_that_the_preparation_used():
    async def work(sandbox):
        prepared = await sandbox.read_file("python")
        assert prepared == "/opt/miniconda3/envs/testbed/bin/python3\n"
        login = ["bash", "--login", "-c"]
        assert (await sandbox.exec([*login, "cd /; which python3"])).stdout == prepared
        for padding in "", "#" * (9 << 20):
            code = f"import os, sys; print(sys.executable, os.getcwd()); exit(3)\n{padding}"
            ran = await sandbox.exec([*login, "python3 -"], input=code)
            assert (ran.stdout.split(), ran.returncode) == ([prepared.strip(), "/testbed"], 3)
        # An agent's start-up files cannot steer a scorer's program.
        assert (await sandbox.exec(["which", "python3"])).stdout == "/usr/bin/python3\n"

    image = {"image": "berth-test-swe", "user": "root", "workdir": "/testbed"}
    in_sandbox(BerthConfig(**image, prepare="which python3 >python"), work)


@pytest.mark.parametrize("name", ["compose.yaml", "Dockerfile"])
def test_a_task_with_dockers_files_does_not_run_on_the_default_image(tmp_path, name):
    (tmp_path / name).touch()
    run = """
from inspect_ai import Task, eval

[log] = eval(Task(sandbox="berth"), model="mockllm/model", display="none")
print(log.status, log.error)
"""
    ran = subprocess.run(
        [sys.executable, "-c", run], cwd=tmp_path, capture_output=True, text=True, timeout=200
    )
    assert ran.stdout.startswith("error") and f"{name}; build its image" in ran.stdout


def test_a_failed_preparation_shows_its_log():
    with pytest.raises(RuntimeError, match="exited with 3.*\nno luck"):
        in_sandbox(BerthConfig(prepare="echo no luck; (exit 3); echo unreached"), None)


def test_the_guides_task_forks_its_attempts_and_leaves_nothing(tmp_path):
    task = re.search(r"```python\n(.*?)```", GUIDE.read_text(), re.S)[1]
    (tmp_path / "task.py").write_text(task.replace("fix-greeting:1", "berth-base"))
    run = """
from inspect_ai import eval
from inspect_ai.model import ModelOutput, get_model

def reply(messages, *_):
    if messages[-1].role == "tool":
        return ModelOutput.from_content("mockllm/model", "Done.")
    # This passes only if no other attempt has touched the same files.
    fix = "mkdir /opt/once && sed -i s/Helo/Hello/ greet.sh"
    return ModelOutput.for_tool_call("mockllm/model", "bash", {"command": fix})

[log] = eval("task.py", model=get_model("mockllm/model", custom_outputs=reply), display="none")
print(log.status, log.error, [sample.score.value for sample in log.samples])
"""
    ran = subprocess.run(
        [sys.executable, "-c", run], cwd=tmp_path, capture_output=True, text=True, timeout=200
    )
    assert ran.stdout == f"success None {['C'] * 4}\n", ran.stderr
    with berth.Sandboxes() as sandboxes:
        assert not list(sandboxes.list_sandboxes(labels={"berth.created-by": "inspect"}))
