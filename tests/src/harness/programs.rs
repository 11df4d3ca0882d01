//! Locates the programs under test and the tools that test them.

use std::{
    env,
    ffi::OsStr,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

/// The root of the checkout.
pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("this package is in the workspace")
}

/// `berth` or `berth-sandbox`, built with the same profile as the caller.
pub fn binary(name: &str) -> PathBuf {
    let caller = env::current_exe().expect("the test has a path");
    let found = caller.ancestors().skip(1).take(2).map(|dir| dir.join(name)).find(|p| p.is_file());
    found.unwrap_or_else(|| panic!("{name} is not built: run `cargo build` first, or tests/run"))
}

/// A program that `tests/tools/install` installs, or else one on the `PATH`.
pub fn tool(name: &str) -> PathBuf {
    let tools = env::var_os("BERTH_TOOLS").map_or(repository().join("target/tools"), Into::into);
    let own = ["venv/bin", "conda/bin"].map(|dir| tools.join(dir));
    let path = env::var_os("PATH").unwrap_or_default();
    let mut candidates = own.into_iter().chain(env::split_paths(&path)).map(|dir| dir.join(name));
    let found = candidates.find(|candidate| candidate.is_file());
    found.unwrap_or_else(|| panic!("{name} is not installed: tests/run installs it"))
}

/// A command for one of Berth's binaries, with none of the developer's own keys or settings.
pub fn command(name: &str) -> tokio::process::Command {
    let mut command = tokio::process::Command::from(isolated(binary(name)));
    command.kill_on_drop(true);
    command
}

/// A command for any program, with none of the developer's own keys or settings.
pub fn isolated(program: impl AsRef<OsStr>) -> Command {
    let inherited = env::vars().filter(|(name, _)| {
        ["PATH", "HOME", "TMPDIR"].contains(&name.as_str()) || name.starts_with("DOCKER_")
    });
    let mut command = Command::new(program);
    command
        .env_clear()
        .envs(inherited)
        .env("BERTH_NO_REGISTRY", "1")
        .env("BERTH_PULL", "never")
        .stdin(Stdio::null());
    command
}

/// Runs a command that must succeed, and returns its standard output without the last newline.
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|s| String::from_utf8_lossy(s));
    assert!(output.status.success(), "{command:?}: {}\n{stdout}{stderr}", output.status);
    stdout.trim_end().to_owned()
}
