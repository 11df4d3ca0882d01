//! Checks a turn's outcome criteria: the rubric and the commands that grade it.

use std::time::Duration;

use berth_api::v1::OutcomeCriteria;
use berth_provider::Providers;

use crate::service::checks::{self, Checked};
use crate::service::error::invalid;

const MAX_CHECKS: usize = 32;
const MAX_PATHS: usize = 256;
const MAX_PATH_BYTES: usize = 1_024;
const MAX_CHECK_TIME: Duration = Duration::from_secs(3_600);

pub fn check(providers: &Providers, criteria: &OutcomeCriteria) -> Checked {
    if criteria.rubric.trim().is_empty() && criteria.checks.is_empty() {
        return Err(invalid("options.outcome", "needs a rubric or a check"));
    }
    checks::size("options.outcome.rubric", criteria.rubric.len(), checks::MAX_NOTE_BYTES)?;
    checks::each("options.outcome.checks", &criteria.checks, MAX_CHECKS, |field, command| {
        if command.trim().is_empty() {
            return Err(invalid(field, "is blank, and would always pass"));
        }
        checks::size(field, command.len(), checks::MAX_NOTE_BYTES)
    })?;
    let paths = &criteria.protected_paths;
    checks::each("options.outcome.protected_paths", paths, MAX_PATHS, |field, path| {
        protected_path(field, path)
    })?;
    checks::within("options.outcome.max_revisions", criteria.max_revisions, 0..=100)?;
    checks::duration("options.outcome.check_timeout", criteria.check_timeout, MAX_CHECK_TIME)?;
    checks::model(providers, "options.outcome.grader", criteria.grader.as_ref())
}

fn protected_path(field: &str, path: &str) -> Checked {
    checks::line(field, path, MAX_PATH_BYTES)?;
    if path.contains(['*', '?']) {
        return Err(invalid(field, format!("is {path:?}; name a file or folder, not a pattern")));
    }
    if berth_machine::features::outcomes::protected_path(path).is_none() {
        let problem =
            format!("is {path:?}; name a file or folder other than the work folder, with no `..`");
        return Err(invalid(field, problem));
    }
    Ok(())
}
