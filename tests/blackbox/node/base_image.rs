//! Tests what `berth-base` can do with no network, and when it is built again.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use berth_tests::{Launch, binary, docker, isolated, run};
use tempfile::TempDir;

#[tokio::test]
async fn the_usual_tools_do_their_jobs() {
    let service = Launch::sandbox().start().await;
    let sandbox = service.sandbox("a").create().await;
    for job in [
        r#"printf '#include <stdio.h>\nint main() { puts("42"); }' > a.c; make -s a && ./a"#,
        "git init -q r && git -C r commit -q --allow-empty -m 42 && git -C r log --format=%s",
        "echo '[42]' > n && jq '.[0]' n | rg 4",
        "sqlite3 :memory: 'select 6 * 7'",
        "echo 42 > z && python -m zipfile -c z.zip z && unzip -p z.zip",
        r#"echo '{"scripts": {"test": "node -p 6*7"}}' > package.json && npm -s test"#,
        "echo 'def test_it(): print(42)' > test_it.py && pytest -qs | head -n 1",
        "python -c \"import numpy, pandas, matplotlib.pyplot as plt
pandas.DataFrame({'n': numpy.array([20, 22])}).to_excel('n.xlsx')
table = pandas.read_excel('n.xlsx'); table.plot(); plt.savefig('n.png')
print(table.n.sum())\"",
    ] {
        assert_eq!(sandbox.sh(job).await, "42", "{job}");
    }
}

#[tokio::test]
async fn pip_installs_a_project_for_the_user_and_in_a_venv() {
    let service = Launch::sandbox().start().await;
    let sandbox = service.sandbox("a").create().await;
    for (name, install, python) in [
        ("plain", "pip install .", "python"),
        ("editable", "pip install -e .", "python"),
        ("apart", "python -m venv ~/v && ~/v/bin/pip install -e .", "~/v/bin/python"),
    ] {
        let job = format!(
            "mkdir ~/{name} && cd ~/{name} && echo 'print(42)' > {name}.py &&
             printf '[project]\\nname = \"{name}\"\\nversion = \"1\"' > pyproject.toml &&
             ({install}) >&2 && cd / && {python} -c 'import {name}'"
        );
        assert_eq!(sandbox.sh(&job).await, "42", "{install}");
    }
}

#[tokio::test]
async fn a_dependency_does_not_bring_in_a_numpy_that_breaks_pandas() {
    let service = Launch::sandbox().start().await;
    let sandbox = service.sandbox("a").create().await;
    for version in ["1.99", "2.0"] {
        let wheel = super::MAKE_WHEEL.replace("greeting", "numpy");
        let wheel = wheel.replace("numpy-1.0", &format!("numpy-{version}"));
        sandbox.sh(&wheel.replace("\\nVersion: 1.0", &format!("\\nVersion: {version}"))).await;
    }
    let install = "pip install --dry-run --no-index --find-links . 'numpy>=1.26' | tail -n 1";
    assert_eq!(sandbox.sh(&format!("rm numpy.py; {install}")).await, "Would install numpy-1.99");
    let in_venv = format!("python -m venv v && v/bin/{install}");
    assert_eq!(sandbox.sh(&in_venv).await, "Would install numpy-2.0");
}

/// A `docker` whose `berth-base` has the labels in `$LABELS`, and which prints the builds that it
/// is asked for.
const DOCKER: &str = r#"#!/bin/sh
case "$*" in
*berth.recipe*\ berth-base) [ -n "$LABELS" ] && echo "${LABELS% *}" ;;
*berth.base*\ berth-base) echo "${LABELS#* }" ;;
build*) echo "$*"; [ -z "$FAIL" ] ;;
esac
"#;

#[test]
fn if_stale_builds_only_an_image_that_is_missing_or_from_another_recipe() {
    let bin = TempDir::new().unwrap();
    let fake = bin.path().join("docker");
    fs::write(&fake, DOCKER).unwrap();
    fs::set_permissions(&fake, fs::Permissions::from_mode(0o755)).unwrap();
    let build = |labels: &str, fail: &str| {
        let mut command = isolated(binary("berth-sandbox"));
        command.env("PATH", format!("{}:/usr/bin:/bin", bin.path().display()));
        command.env("LABELS", labels).env("FAIL", fail).args(["build-image", "--if-stale"]);
        command
    };
    let label = r#"--format={{index .Config.Labels "berth.recipe"}}"#;
    let recipe = docker(&["image", "inspect", label, "berth-base"]);

    assert_eq!(run(&mut build(&format!("{recipe} own-base"), "")), "");
    let with_no_recipe = " ";
    assert_eq!(run(&mut build(with_no_recipe, "")), "");
    let missing = run(&mut build("", ""));
    assert!(missing.contains(&format!("berth.recipe={recipe}")), "{missing}");
    let stale = run(&mut build("older own-base", ""));
    assert!(stale.contains("BASE=own-base"), "{stale}");
    // An old image is better than none, as on a machine that is offline.
    assert!(build("older own-base", "1").output().unwrap().status.success());
    assert!(!build("", "1").output().unwrap().status.success());
}
