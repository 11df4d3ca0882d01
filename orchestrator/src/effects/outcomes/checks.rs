//! Makes the copy with its home and protected paths put back, and runs the checks in it.

use std::path::{Path, PathBuf};

use berth_api::sandbox::v1::{
    ComposeSnapshotRequest, ExecRequest, ExecResponse, FileType, Sandbox, StatFileRequest,
    WrittenFile,
};
use berth_api::v1::{CheckResult, Environment, Inspection};
use berth_machine::features::outcomes::Checks;
use berth_machine::tools::clip;
use berth_shared::duration;
use berth_shared::spec::DEFAULT_WORKDIR;
use tonic::Code;

use super::copy::snapshot_ids;
use super::{Copy, Failure, PREPARE_TIME, changes};
use crate::effects::{Job, terminal};
use crate::fleet::CallError;

const MAX_OUTPUT_CHARACTERS: usize = 6_000;

/// The home, and in case that is the work folder, the parts of it that decide what a command does.
const HOME_PATHS: [&str; 6] =
    ["~", "~/.bash_login", "~/.bash_profile", "~/.bashrc", "~/.local", "~/.profile"];

pub async fn run(
    copy: &Copy<'_>,
    checks: &Checks,
    environment: Environment,
) -> Result<Inspection, Failure> {
    let lifetime = PREPARE_TIME + checks.timeout * checks.commands.len() as u32;
    let work = copy.save_work(lifetime).await?;
    let mut inspection = changes::list(copy, &work, checks.wants_diff).await?;
    if checks.commands.is_empty() {
        return Ok(inspection);
    }

    let [_, snapshot_id] = snapshot_ids(copy.id);
    let compose = ComposeSnapshotRequest {
        snapshot_id: snapshot_id.clone(),
        base_snapshot_id: work,
        source_snapshot_id: copy.baseline_id(),
        files: put_back(&checks.protected_paths),
        lifetime: Some(duration::to_proto(lifetime)),
        keep_workdir: true,
    };
    copy.compose(compose).await?;
    let sandbox = copy.create(snapshot_id, environment, lifetime).await?;
    for path in &checks.protected_paths {
        check_protection(copy, &sandbox, path).await?;
    }

    for (index, command) in checks.commands.iter().enumerate() {
        let request = ExecRequest {
            sandbox_id: copy.id.into(),
            command: command.clone(),
            execution_id: format!("check-{index}"),
            boot_id: sandbox.boot_id.clone(),
            timeout: Some(duration::to_proto(checks.timeout)),
            restart: true,
            ..Default::default()
        };
        let result =
            copy.call(request, |mut client, request| async move { client.exec(request).await });
        let result = result.await?;
        let passed = result.exit_code == 0 && !result.timed_out && !result.cancelled;
        let output = output(copy.job, result);
        inspection.checks.push(CheckResult { command: command.clone(), passed, output });
        if !passed {
            break;
        }
    }
    Ok(inspection)
}

fn put_back(protected_paths: &[String]) -> Vec<WrittenFile> {
    let mut paths = Vec::from(HOME_PATHS.map(String::from));
    for path in protected_paths {
        // Python would run what is in this folder in place of a protected file.
        paths.push(Path::new(path).with_file_name("__pycache__").display().to_string());
        paths.push(path.clone());
    }
    paths.into_iter().map(|path| WrittenFile { path, digest: String::new() }).collect()
}

/// Fails for a path whose content has not been put back: a link, or one behind a link of the image,
/// which a snapshot does not know.
async fn check_protection(copy: &Copy<'_>, sandbox: &Sandbox, path: &str) -> Result<(), Failure> {
    let absolute = match path.strip_prefix("~/") {
        Some(in_home) => Path::new(&sandbox.home).join(in_home),
        None => Path::new(&sandbox.workdir).join(path),
    };
    if absolute == Path::new(&sandbox.workdir) {
        return Err(Failure::ProtectedWorkdir(path.into()));
    }
    // A baseline lists all of this folder, so the links above a path in it have been followed.
    let is_listed = absolute.starts_with(DEFAULT_WORKDIR) && !copy.baseline_id().is_empty();
    let parts = absolute.ancestors().take_while(|part| *part != Path::new(DEFAULT_WORKDIR));
    for part in parts.take(if is_listed { 1 } else { usize::MAX }) {
        let link = PathBuf::from_iter(part.components()).display().to_string();
        let request = StatFileRequest { sandbox_id: copy.id.into(), path: link.clone() };
        match copy
            .call(request, |mut client, stat| async move { client.stat_file(stat).await })
            .await
        {
            Ok(found) if found.file.as_ref().is_some_and(|it| it.r#type() == FileType::Symlink) => {
                return Err(Failure::ProtectedLink { path: path.into(), link });
            }
            Ok(_) => {}
            Err(CallError::Refused(status))
                if matches!(status.code(), Code::NotFound | Code::PermissionDenied) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

fn output(job: &Job, mut result: ExecResponse) -> String {
    for text in [&mut result.stdout, &mut result.stderr] {
        terminal::render(&job.secrets.mask, text);
    }
    let ending = if result.timed_out {
        "[It timed out.]".into()
    } else {
        format!("[Exit code {}.]", result.exit_code)
    };
    let mut output = format!("{}{}{ending}", result.stdout, result.stderr);
    // Mask before truncating: a secret that is cut in two would not be recognised.
    job.secrets.mask.text(&mut output);
    clip(output, MAX_OUTPUT_CHARACTERS)
}
