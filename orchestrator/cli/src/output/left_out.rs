//! Tells the user which changes a patch or `--output` does not have, and how to get them.

use std::{collections::BTreeMap, path::Path};

use berth_api::sandbox::v1::{LeftOut, LeftOutReason};

use crate::view;

/// For each reason.
const MAX_NAMED: usize = 50;

/// Whether it is probably part of the work, and not left out on purpose.
pub fn is_loss(left_out: &LeftOut) -> bool {
    use LeftOutReason::{EmptyFolder, Ignored, ToolFiles};
    !matches!(left_out.reason(), ToolFiles | Ignored | EmptyFolder)
}

/// The paths are relative to `folder` in the workspace.
pub fn show(all: &[LeftOut], session_id: &str, folder: &str) {
    let mut by_reason = BTreeMap::<_, Vec<&str>>::new();
    for left_out in all {
        by_reason.entry(left_out.reason()).or_default().push(&left_out.path);
    }
    for (reason, paths) in by_reason {
        let copy = copy_command(session_id, &Path::new(folder).join(paths[0]).to_string_lossy());
        let (what, advice) = match reason {
            LeftOutReason::ToolFiles => ("tools' own files", String::new()),
            LeftOutReason::EmptyFolder => ("empty folders", String::new()),
            LeftOutReason::Ignored => ("what git ignores", format!("; use --no-ignore, or {copy}")),
            LeftOutReason::TooLarge => ("what is too large", format!("; use {copy}")),
            LeftOutReason::OriginalMissing => {
                ("what has no saved original to compare with", format!("; use {copy}"))
            }
            LeftOutReason::Unreadable | LeftOutReason::Unspecified => {
                ("what could not be read", String::new())
            }
        };
        let mut names = paths[..paths.len().min(MAX_NAMED)].join(", ");
        if paths.len() > MAX_NAMED {
            names += &format!(" and {} more", paths.len() - MAX_NAMED);
        }
        view::note(format!("[left out {what}: {names}{advice}]"));
    }
}

pub fn copy_command(session_id: &str, path: &str) -> String {
    let source = format!("{session_id}:{}", path.trim_end_matches('/'));
    format!("`berth cp {} .`", shlex::try_quote(&source).unwrap_or_default())
}
