//! The flags that say what done means.

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use berth_api::v1::OutcomeCriteria;

use crate::input;

const MAX_RUBRIC_MIB: u64 = 1;

#[derive(clap::Args)]
#[command(next_help_heading = "Outcome")]
pub struct Outcome {
    /// A command that must pass on a copy of the agent's files (may be repeated)
    #[arg(long, value_name = "COMMAND")]
    check: Vec<String>,
    /// A path in /workspace to put back as it was before the checks run (may be repeated)
    #[arg(long, value_name = "PATH")]
    protect: Vec<String>,
    /// What a grader judges the work by, once the checks pass
    #[arg(long, value_name = "FILE")]
    rubric: Option<PathBuf>,
    /// How many more tries the agent gets after its first [default: 3]
    #[arg(long, value_name = "N")]
    max_revisions: Option<u16>,
}

impl Outcome {
    pub fn criteria(self) -> Result<Option<OutcomeCriteria>> {
        if self.check.is_empty() && self.rubric.is_none() {
            ensure!(
                self.protect.is_empty() && self.max_revisions.is_none(),
                "--protect and --max-revisions need --check COMMAND or --rubric FILE"
            );
            return Ok(None);
        }
        Ok(Some(OutcomeCriteria {
            rubric: self.rubric.as_deref().map(rubric).transpose()?.unwrap_or_default(),
            checks: self.check,
            protected_paths: self.protect,
            max_revisions: self.max_revisions.map(i32::from),
            ..Default::default()
        }))
    }
}

fn rubric(path: &Path) -> Result<String> {
    let read = || {
        let text = input::text(File::open(path)?, MAX_RUBRIC_MIB)?;
        ensure!(!text.trim().is_empty(), "it is blank, so nothing would be graded");
        Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
    };
    read().with_context(|| format!("cannot read the rubric {}", path.display()))
}
