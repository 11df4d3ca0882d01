//! `berth-sandbox build-image`: runs the script `deploy/build-image`, from a copy embedded in this
//! binary.

use std::fs;

use anyhow::{Context, ensure};
use clap::Args;
use clap::builder::FalseyValueParser;
use tokio::process::Command;

macro_rules! embed {
    ($($path:literal),*) => { [$(($path, include_str!(concat!("../../../deploy/", $path)))),*] };
}

const BUILD_FILES: [(&str, &str); 4] =
    embed!("build-image", "base-image/Dockerfile", "base-image/packages", "base-image/finish");

#[derive(Args)]
pub struct Flags {
    /// What to call the image
    #[arg(long, value_name = "NAME", default_value = "berth-base")]
    tag: String,

    /// The Debian image to build on [default: debian:bookworm-slim]
    #[arg(long, value_name = "IMAGE")]
    base: Option<String>,

    /// Pull nothing: put Debian together from its packages, with mmdebstrap
    #[arg(long, value_parser = FalseyValueParser::new())]
    no_registry: bool,

    /// Do nothing if the image exists and was made from this version's recipe
    #[arg(long)]
    if_stale: bool,
}

pub async fn run(flags: Flags) -> anyhow::Result<()> {
    let directory = tempfile::tempdir().context("cannot make a temporary directory")?;
    fs::create_dir(directory.path().join("base-image"))?;
    for (path, content) in BUILD_FILES {
        fs::write(directory.path().join(path), content)?;
    }
    let mut script = Command::new("bash");
    script.arg(directory.path().join("build-image")).args(["--tag", &flags.tag]);
    script.args(flags.base.iter().flat_map(|base| ["--base", base]));
    script.env_remove("BERTH_NO_REGISTRY").args(flags.no_registry.then_some("--no-registry"));
    script.args(flags.if_stale.then_some("--if-stale"));
    let status = script.status().await.context("cannot run bash, which the recipe needs")?;
    ensure!(status.success(), "the image was not built");
    Ok(())
}
