//! Tests that Berth works without its source tree, both when installed by cargo and when unpacked
//! from a release archive.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use berth_tests::{Launch, binary, isolated, repository, run, unique_name};
use tempfile::TempDir;

use crate::one_task::OneTask;

/// Installs the last commit under `root`, then removes every copy of the source that it came from.
fn cargo_install(root: &Path) {
    let (scratch, name) = (TempDir::new().unwrap(), unique_name());
    let clone = scratch.path().join(&name);
    run(Command::new("git").args(["clone", "--quiet"]).arg(repository()).arg(&clone));

    // Dependencies are taken from the workspace's build, whose own binaries stay as they are.
    // The lower priority keeps the compiler from starving the tests that run beside it.
    let mut install = Command::new("nice");
    install.env("CARGO_BUILD_BUILD_DIR", binary("berth").ancestors().nth(2).unwrap());
    install.args([env!("CARGO"), "install", "--quiet", "--locked", "--debug"]);
    install
        .arg("--git")
        .arg(format!("file://{}", clone.display()))
        .args(["berth", "berth-sandbox"]);
    run(install.arg("--root").arg(root).arg("--target-dir").arg(scratch.path()).current_dir(root));

    let home = std::env::var_os("CARGO_HOME").map(PathBuf::from);
    let cache = home.unwrap_or_else(|| std::env::home_dir().unwrap().join(".cargo")).join("git");
    for copy in ["db", "checkouts"].iter().flat_map(|kind| cache.join(kind).read_dir().unwrap()) {
        let copy = copy.unwrap();
        if copy.file_name().to_string_lossy().starts_with(&name) {
            std::fs::remove_dir_all(copy.path()).unwrap();
        }
    }
}

/// Packs the binaries under `installed`, and unpacks the archive under `root` as the manual does.
fn release_and_unpack(installed: &Path, root: &Path) {
    let dist = TempDir::new().unwrap();
    let mut release = isolated(repository().join("deploy/release"));
    release.arg("--binaries").arg(installed.join("bin")).arg("--out").arg(dist.path());
    let archive = run(&mut release);
    run(isolated("sha256sum").args(["--check", &format!("{archive}.sha256")]).current_dir(&dist));
    run(isolated("tar").args(["-xzf", &archive, "--strip-components=1", "-C"]).arg(root));
}

async fn run_a_task(root: &Path, image: &str) {
    let [berth, berth_sandbox] = ["bin/berth", "bin/berth-sandbox"].map(|path| root.join(path));
    let task = OneTask::new().await;
    let sandbox = Launch::sandbox().program(&berth_sandbox).flag("image", image).start().await;
    let server =
        Launch::orchestrator(&sandbox).program(&berth).envs(task.variables()).start().await;

    let mut client = isolated(&berth);
    client.env("BERTH_SERVER", server.url()).current_dir(root);
    task.run_by(client).await;
}

struct Image(String);

impl Drop for Image {
    fn drop(&mut self) {
        let _ = isolated("docker").args(["rmi", &self.0]).output();
    }
}

#[tokio::test]
async fn cargo_install_and_a_release_archive_run_a_task_with_no_file_from_the_repository() {
    let (installed, unpacked) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    cargo_install(installed.path());
    let image = Image(unique_name());
    let mut build_image = isolated(installed.path().join("bin/berth-sandbox"));
    run(build_image.args(["build-image", "--tag", &image.0]).current_dir(&installed));
    run_a_task(installed.path(), &image.0).await;

    release_and_unpack(installed.path(), unpacked.path());
    drop(installed);
    run_a_task(unpacked.path(), &image.0).await;
    assert!(unpacked.path().join("share/berth/proto/berth/v1/session.proto").is_file());
}
