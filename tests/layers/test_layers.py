"""Runs the project's own layouts on small crates, each with one violation or none."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from check import LAYOUTS
from rules import Layout, check

ORCHESTRATOR, MACHINE, SANDBOX = (
    LAYOUTS["orchestrator"],
    LAYOUTS["machine"],
    LAYOUTS["sandbox"],
)
FEATURES = ["goals", "mcp", "memory", "outcomes", "round_robin"]


def write_crate(repository: Path, layout: Layout, files: dict[str, str]) -> None:
    """Writes an empty module for each of the layout's components, and then `files`."""
    modules = [name.removesuffix("/*") for layer in layout.layers for name in layer]
    modules += [
        name for importer, peers in layout.peers.items() for name in (importer, *peers)
    ]
    if "features" in modules:
        modules += ["testing", *(f"features/{name}" for name in FEATURES)]
    for file, text in (
        {"lib.rs": ""} | {f"{it}/mod.rs": "" for it in modules} | files
    ).items():
        path = repository / layout.src / file
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def violations(repository: Path, layout: Layout, files: dict[str, str]) -> list[str]:
    write_crate(repository, layout, files)
    return [violation.message for violation in check(layout, repository)]


@pytest.mark.parametrize(
    "code",
    [
        "use crate::runtime::Runtime;",
        "pub(crate) use crate::runtime;",
        "use crate::runtime::*;",
        "use crate::{ids, runtime::{Runtime as R}};",
        "use crate::runtime::{self as r};",
        "use {std::fmt, crate::runtime::Runtime};",
        "use super::super::runtime::Runtime;",
        "use self::super::super::runtime::Runtime;",
        "mod tests { use super::super::super::runtime::Runtime; }",
        "mod tests { fn f() {} } use super::super::runtime::Runtime;",
        "fn f() { use crate::runtime::start; start(); }",
        "fn f(_: Vec<crate::runtime::Runtime>) {}",
        "fn f() { <crate::runtime::Runtime as Default>::default(); }",
        "fn f() { select! { _ = crate :: /* here */ runtime::start() => {} } }",
        "macro_rules! m { () => { $crate::runtime::start() } }",
        "use crate as root; fn f() { root::runtime::start(); }",
        "use crate::r#runtime::Runtime;",
        "use crate::Runtime;",
        "use crate::Renamed;",
        "fn f() { crate::Runtime::new(); }",
        "fn f<'a>(_: &'a str) { ['\"', '\\'', '{']; crate::runtime::start(); }",
        'const S: &str = r#"a " // b"#; use crate::runtime;',
        'const S: &str = "\\\\"; use crate::runtime;',
    ],
)
def test_an_import_from_a_higher_layer_fails(tmp_path: Path, code: str) -> None:
    root = "pub use runtime::Runtime; use self::Runtime as Renamed;"
    [found] = violations(tmp_path, ORCHESTRATOR, {"lib.rs": root, "store/log.rs": code})
    assert "`store` may not import `runtime`, which is in a higher layer" in found


@pytest.mark.parametrize(
    "code",
    [
        "use crate::{clock, ids::Tenant}; use super::*;",
        "use crate::Tenant;",
        "use tokio::runtime::Runtime; fn f() { tokio::runtime::Handle::current(); }",
        "use tokio::runtime; fn f() { runtime::Handle::current(); }",
        "use ::runtime::Runtime;",
        "use super::runtime::Setting;",
        "mod tests { use super::super::runtime::Setting; }",
        "// use crate::runtime;\n/* /* nested */ crate::runtime::start() */",
        'const S: &str = "use crate::runtime;";',
        "pub(in crate::runtime) fn f() -> impl Sized + use<> {}",
    ],
)
def test_what_is_not_an_upward_import_passes(tmp_path: Path, code: str) -> None:
    files = {"lib.rs": "pub use ids::Tenant;", "store/log.rs": code}
    assert violations(tmp_path, ORCHESTRATOR, files) == []


@pytest.mark.parametrize(
    ("layout", "file", "code", "message"),
    [
        (ORCHESTRATOR, "edge/grpc.rs", "use crate::store::Store;", "may import only"),
        (
            ORCHESTRATOR,
            "edge/grpc.rs",
            "use crate::runtime::Runtime;",
            "may import only",
        ),
        (ORCHESTRATOR, "edge/grpc.rs", "use crate::effects::Job;", "may import only"),
        (ORCHESTRATOR, "fleet/a.rs", "use crate::skills::Bundle;", "its peer `skills`"),
        (ORCHESTRATOR, "utils/mod.rs", "", "`utils` is in no layer"),
        (ORCHESTRATOR, "utils.rs", "", "`utils` is in no layer"),
        (
            ORCHESTRATOR,
            "store/a.rs",
            "use crate::Command;",
            "an item that is in no layer",
        ),
        (ORCHESTRATOR, "store/a.rs", "use crate::*;", "glob"),
        (ORCHESTRATOR, "lib.rs", "pub use runtime::*;", "glob"),
        (ORCHESTRATOR, "store/a.rs", '#[path = "../runtime/a.rs"] mod a;', "#[path]"),
        (MACHINE, "core/a.rs", "use crate::session::Work;", "higher layer"),
        (
            MACHINE,
            "projection/a.rs",
            "use crate::features::goals::Goal;",
            "higher layer",
        ),
        (
            MACHINE,
            "format1/a.rs",
            "use crate::features::goals::Goal;",
            "may import only",
        ),
        (MACHINE, "features/mcp/a.rs", "use crate::session::Work;", "higher layer"),
        (
            MACHINE,
            "features/mcp/mod.rs",
            "use super::goals::Goal;",
            "its peer `features/goals`",
        ),
        (
            MACHINE,
            "features/mcp/a.rs",
            "use crate::features; type G = features::goals::G;",
            "peer",
        ),
        (MACHINE, "features/mcp/mod.rs", "use super::*;", "glob"),
        (SANDBOX, "backend/a.rs", "use crate::sandboxes::Pool;", "higher layer"),
        (
            SANDBOX,
            "egress/a.rs",
            "use crate::snapshots::Store;",
            "its peer `snapshots`",
        ),
        (SANDBOX, "backend/a.rs", "use bollard::Client;", "`bollard`"),
        (SANDBOX, "sandboxes/a.rs", "use crate::backend::docker::Engine;", "`docker`"),
    ],
)
def test_each_rule_fails(
    tmp_path: Path, layout: Layout, file: str, code: str, message: str
) -> None:
    [found] = violations(tmp_path, layout, {file: code})
    assert message in found


@pytest.mark.parametrize(
    ("layout", "file", "code"),
    [
        (ORCHESTRATOR, "edge/grpc.rs", "use crate::{ids::Tenant, service::Caller};"),
        (MACHINE, "session/a.rs", "use crate::features::{goals, mcp};"),
        (
            MACHINE,
            "features/goals/tests.rs",
            "use crate::{core::State, testing::given};",
        ),
        (MACHINE, "testing/a.rs", "use crate::{features::goals, session::Work, *};"),
        (SANDBOX, "backend/docker/a.rs", "use bollard::Docker;"),
    ],
)
def test_what_a_layout_allows_passes(
    tmp_path: Path, layout: Layout, file: str, code: str
) -> None:
    assert violations(tmp_path, layout, {file: code}) == []


def test_a_component_may_offer_a_lower_type_as_its_own(tmp_path: Path) -> None:
    files = {
        "service/mod.rs": "pub use crate::store::Role;",
        "edge/a.rs": "use crate::service::Role;",
    }
    assert violations(tmp_path, ORCHESTRATOR, files) == []


def test_a_declared_peer_may_be_imported_in_one_direction(tmp_path: Path) -> None:
    layout = replace(ORCHESTRATOR, peers={"skills": ["secrets"]})
    files = {"skills/a.rs": "use crate::secrets;", "secrets/a.rs": "use crate::skills;"}
    [found] = violations(tmp_path, layout, files)
    assert "`secrets` may not import its peer `skills`" in found


def test_peers_cannot_be_declared_in_a_cycle(tmp_path: Path) -> None:
    peers = {"skills": ["secrets"], "secrets": ["fleet"], "fleet": ["skills"]}
    [found] = violations(tmp_path, replace(ORCHESTRATOR, peers=peers), {})
    assert "peers form a cycle" in found


def test_a_layout_whose_source_has_moved_fails(tmp_path: Path) -> None:
    assert "does not exist" in check(SANDBOX, tmp_path)[0].message


@pytest.mark.parametrize(
    ("file", "code", "feature"),
    [
        ("core/a.rs", "fn has_goal() {}", "goals"),
        ("core/a.rs", "struct RoundRobinState;", "round_robin"),
        ("core/a.rs", "const MAX_MEMORIES: u8 = 1;", "memory"),
        ("core/a.rs", "struct MCPServer;", "mcp"),
        ("core/a.rs", "struct Outcome;", "outcomes"),
        ("core/a.rs", "// The outcome is graded.", "outcomes"),
        ("core/a.rs", "/// Wakes each sub-agent.", "subagents"),
        ("core/a.rs", "/* Not in a\nround robin. */", "round_robin"),
        ("core/a.rs", "fn spawn_thread() {}", "thread"),
        ("core/turn/tests.rs", "#[test] fn a_goal_ends_the_turn() {}", "goals"),
        ("core/goal_state.rs", "", "goals"),
    ],
)
def test_a_feature_named_in_core_fails(
    tmp_path: Path, file: str, code: str, feature: str
) -> None:
    [found] = violations(tmp_path, MACHINE, {file: code})
    assert found.startswith(f"`{feature}` in") and found.endswith(
        "core/ names no feature"
    )


def test_a_new_features_name_is_banned_from_core_at_once(tmp_path: Path) -> None:
    files = {"core/a.rs": "fn has_budget() {}"}
    assert violations(tmp_path, MACHINE, files) == []
    assert (
        len(violations(tmp_path, MACHINE, files | {"features/budgets/mod.rs": ""})) == 1
    )


@pytest.mark.parametrize(
    "code",
    [
        "fn goalpost(round: u8, robin: u8) {}",
        "/// Sets the `ToolOutcome`.\nfn f(it: ToolOutcome) { call.outcome = it; }",
        'const TEXT: &str = "out of memory";',
    ],
)
def test_what_only_resembles_a_features_name_passes(tmp_path: Path, code: str) -> None:
    assert violations(tmp_path, MACHINE, {"core/a.rs": code}) == []


def test_the_command_fails_and_names_the_file_and_line(tmp_path: Path) -> None:
    command: list[str | Path] = [
        sys.executable,
        Path(__file__).with_name("check.py"),
        "--repository",
        tmp_path,
    ]
    write_crate(tmp_path, SANDBOX, {})
    subprocess.run([*command, "sandbox"], check=True)

    code = 'const S: &str = "\n";\nuse crate::{\n    ids,\n    api::Api,\n};'
    write_crate(tmp_path, SANDBOX, {"link/a.rs": code})
    failed = subprocess.run(
        [*command, "sandbox"], check=False, capture_output=True, text=True
    )
    assert failed.returncode == 1
    assert failed.stdout.startswith(
        "sandbox-svc/src/link/a.rs:5: `link` may not import `api`"
    )
