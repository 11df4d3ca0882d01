//! The flags that give a turn an outcome: the checks and the rubric that grade its work.

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use berth_api::v1::{ExecRequest, OutcomeCriteria, SendMessageRequest, exec_response::Update};

use crate::{client::Client, input, view};

const MAX_RUBRIC_MIB: u64 = 1;

#[derive(clap::Args)]
#[command(next_help_heading = "Outcome")]
pub struct Outcome {
    /// A command that must pass on a copy of the agent's files (may be repeated)
    #[arg(long, value_name = "COMMAND")]
    check: Vec<String>,
    /// A path, absolute or in the work folder, to put back as it was before the checks run (may be repeated)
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
        // The server would refuse it too, but only after the files have been sent.
        if let Some(pattern) = self.protect.iter().find(|path| path.contains(['*', '?'])) {
            bail!("--protect {pattern}: name a file or folder, not a pattern");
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

/// Warns about protected paths that do not exist. They are valid, so a typo would otherwise go
/// unnoticed and protect nothing. One that names an upload by its local path is refused.
pub async fn check_protected_paths(
    client: &Client,
    message: &SendMessageRequest,
    uploads: &[PathBuf],
) -> Result<()> {
    // An error is ignored here, because the turn reports any problem with the sandbox.
    for path in absent_paths(client, message).await.unwrap_or_default().lines() {
        let is_in =
            |upload| std::path::absolute(upload).is_ok_and(|it| Path::new(path).starts_with(it));
        ensure!(
            !(uploads.iter().any(is_in) && Path::new(path).exists()),
            "--protect {path}: that is its path on this machine; give its path in the work folder"
        );
        view::note(format!(
            "[--protect {path}: the sandbox has no such path, so check the spelling; \
             this protects no file, unless an earlier try at the outcome had one there]"
        ));
    }
    Ok(())
}

/// The protected paths that the sandbox lacks, one per line.
async fn absent_paths(client: &Client, message: &SendMessageRequest) -> Result<String> {
    let outcome = message.options.as_ref().and_then(|options| options.outcome.as_ref());
    let Some(outcome) = outcome.filter(|outcome| !outcome.protected_paths.is_empty()) else {
        return Ok(String::new());
    };
    let request = ExecRequest {
        session_id: message.session_id.clone(),
        command: r#"(while IFS= read -r p; do case $p in "~/"*) q=$HOME/${p#??};; *) q=$p;; esac
            [ -e "$q" ] || printf '%s\n' "$p"; done)"#
            .into(),
        cwd: ".".into(),
        stdin: (outcome.protected_paths.join("\n") + "\n").into(),
        ..Default::default()
    };
    let mut responses = client.workspace().exec(request).await?.into_inner();
    while let Some(response) = responses.message().await? {
        if let Some(Update::Result(result)) = response.update {
            return Ok(result.stdout);
        }
    }
    Ok(String::new())
}

fn rubric(path: &Path) -> Result<String> {
    let read = || {
        let text = input::text(File::open(path)?, MAX_RUBRIC_MIB)?;
        ensure!(!text.trim().is_empty(), "it is blank, so nothing would be graded");
        Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
    };
    read().with_context(|| format!("cannot read the rubric {}", path.display()))
}
