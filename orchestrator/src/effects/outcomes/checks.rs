//! Compares the agent's files with the baseline, restores protected paths and runs the checks.

use berth_api::sandbox::v1::ExecRequest;
use berth_api::v1::{CheckResult, Inspection};
use berth_machine::features::outcomes::Checks;

use super::{Copy, Failure, HOME, WORKSPACE, passed};

const SCRIPT: &str = include_str!("prepare.sh");
const MAX_LISTED_FILES: usize = 1_000;
/// Less than the script prints, so that a line it has truncated is never listed.
const MAX_LISTED_BYTES: usize = 200_000;

pub async fn run(copy: &Copy<'_>, checks: &Checks) -> Result<Inspection, Failure> {
    let work = copy.fetch(WORKSPACE).await?;
    let mut lines = vec![format!("{HOME}/.{}", copy.id), work, checks.wants_diff.to_string()];
    lines.extend(checks.protected_paths.iter().cloned());
    let printed = copy.script("prepare", SCRIPT, &lines).await?;
    let mut inspection = parse_changes(&printed).ok_or(Failure::UnreadableChanges)?;
    for path in inspection.changed_files.iter_mut().chain(&mut inspection.deleted_files) {
        copy.job.secrets.mask.text(path);
    }

    for (index, command) in checks.commands.iter().enumerate() {
        let check = ExecRequest { command: command.clone(), ..Default::default() };
        let result = copy.exec(format!("check-{index}"), checks.timeout, check).await?;
        let passed = passed(&result);
        let output = copy.output(result);
        inspection.checks.push(CheckResult { command: command.clone(), passed, output });
        if !passed {
            break;
        }
    }
    Ok(inspection)
}

/// Parses the output of `prepare.sh`.
fn parse_changes(printed: &str) -> Option<Inspection> {
    let (list, diff) = printed.split_once("\n\n")?;
    let mut lines = list.split('\n');
    let mut found = Inspection {
        unlisted_files: lines.next()?.trim().parse().ok()?,
        changes: diff.trim_start_matches('\n').into(),
        ..Default::default()
    };
    let mut bytes = 0;
    for line in lines.take(MAX_LISTED_FILES) {
        bytes += line.len();
        if bytes > MAX_LISTED_BYTES {
            break;
        }
        match line.split_once(" ./")? {
            ("D", path) => found.deleted_files.push(path.into()),
            (_, path) => found.changed_files.push(path.into()),
        }
        found.unlisted_files -= 1;
    }
    Some(found)
}
