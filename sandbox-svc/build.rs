//! Builds the guest as a static binary, for `link::GUEST_BINARY` to embed.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    let embedded = out_dir.join("guest");
    println!("cargo::rerun-if-env-changed=CLIPPY_ARGS");
    if env::var_os("CLIPPY_ARGS").is_some() {
        // Clippy links nothing, and lints the guest as a member of the workspace.
        return Ok(fs::write(embedded, [])?);
    }
    let crates = ["guest", "tree", "wire", "../shared/archive", "../shared/text"];
    for input in crates.into_iter().chain(["../Cargo.lock", "../Cargo.toml"]) {
        println!("cargo::rerun-if-changed={input}");
    }

    println!("cargo::rerun-if-changed=../shared/terminal");

    let target = env::var("TARGET")?;
    let profile = if env::var("PROFILE")? == "release" { "guest" } else { "guest-dev" };
    // Sharing the outer build's target directory would deadlock, and OUT_DIR changes too often to
    // cache compiled dependencies, so this build gets a directory beside `debug` and `release`.
    let target_dir = out_dir.ancestors().nth(4).unwrap_or(&out_dir).join("guest-build");
    let mut cargo = Command::new(env::var("CARGO")?);
    cargo.args(["build", "--locked", "--package", "berth-guest", "--profile", profile]);
    // With an explicit target, the flags are not applied to build scripts and macros.
    cargo.args(["--target", &target, "--target-dir"]).arg(&target_dir);
    cargo.env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static");
    cargo.env_remove("RUSTC_WORKSPACE_WRAPPER");
    // The guest gets only the features that it asks for, however the outer build resolves them.
    cargo.env_remove("CARGO_RESOLVER_FEATURE_UNIFICATION");
    if !cargo.status()?.success() {
        return Err("the guest did not build; static linking needs the C library's libc.a".into());
    }
    fs::copy(target_dir.join(target).join(profile).join("berth-guest"), embedded)?;
    Ok(())
}
