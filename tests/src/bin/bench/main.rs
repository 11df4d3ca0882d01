//! Benchmarks the orchestrator, and compares it with other frameworks where they have an
//! equivalent. `tests/bench/runtime` runs this.

mod model;
mod overload;
mod recall;
mod resume;
mod rig;
mod soak;
mod steps;
mod stored;
mod streams;
mod table;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, ValueEnum};

#[derive(Parser)]
pub struct Options {
    /// What to measure. The default is everything but the soak
    work: Vec<Work>,
    /// A Python with tests/bench/requirements.txt, for the peers and the chart
    #[arg(long)]
    python: Option<PathBuf>,
    /// Where to draw the time of each step
    #[arg(long, requires = "python")]
    chart: Option<PathBuf>,
    /// Use a throwaway PostgreSQL server, not SQLite
    #[arg(long)]
    postgres: bool,
    /// How long the soak lasts
    #[arg(long, default_value_t = 20)]
    minutes: u32,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Work {
    Steps,
    Token,
    Streams,
    Stored,
    Resume,
    Overload,
    Recall,
    Soak,
}

#[tokio::main]
async fn main() -> Result<()> {
    berth_shared::server::raise_file_limit()?;
    let options = Options::parse();
    let is_wanted = |work: &&Work| match &options.work[..] {
        [] => **work != Work::Soak,
        chosen => chosen.contains(work),
    };
    for work in Work::value_variants().iter().filter(is_wanted) {
        match work {
            Work::Steps => steps::run(&options).await?,
            Work::Token => streams::one_token(&options).await?,
            Work::Streams => streams::many(&options).await?,
            Work::Stored => stored::run(&options).await?,
            Work::Resume => resume::run(&options).await?,
            Work::Overload => overload::run(&options).await?,
            Work::Recall => recall::run(&options).await?,
            Work::Soak => soak::run(&options).await?,
        }
    }
    Ok(())
}
