//! Lists what `--output` did, as text and as JSON.

use std::path::Path;

use berth_api::sandbox::v1::{ChangeKind, LeftOut};
use serde_json::{Value, json};

use super::{
    left_out,
    place::{Place, Placed},
};
use crate::{schema, view};

#[derive(Default)]
pub struct Report {
    pub files: Vec<Placed>,
    pub left_out: Vec<LeftOut>,
    /// Why no file was fetched.
    pub error: Option<String>,
}

impl Report {
    /// Whether each file that is part of the work is in its place.
    pub fn is_complete(&self) -> bool {
        self.error.is_none()
            && !self.left_out.iter().any(left_out::is_loss)
            && self.files.iter().all(|it| matches!(it.place, Place::Written(_) | Place::Nowhere))
    }

    pub fn show(&self, session_id: &str) {
        if let Some(error) = &self.error {
            let copy = left_out::copy_command(session_id, "PATH");
            return view::note(format!("error: --output got no files: {error}; try {copy}"));
        }
        for Placed { path, kind, place } in &self.files {
            view::note(match place {
                Place::Written(local) if *kind == ChangeKind::Added => {
                    format!("[wrote {}]", shown(local))
                }
                Place::Written(local) => format!("[updated {}]", shown(local)),
                Place::Nowhere => format!("[the turn deleted {path}; nothing is deleted here]"),
                Place::Conflict { local, saved } => format!(
                    "[conflict: kept your {}, which is not the version that the agent started from; the agent's is {}]",
                    shown(local),
                    shown(saved)
                ),
                Place::Refused(why) => format!("[did not write {path}: {why}]"),
            });
        }
        left_out::show(&self.left_out, session_id, "");
        if self.files.is_empty() && self.left_out.is_empty() {
            view::note("[the turn changed no file in the work folder]");
        }
    }

    pub fn add_to(&self, result: &mut Value) {
        let file = |Placed { path, kind, place }: &Placed| {
            let (local, error) = match place {
                Place::Written(local) | Place::Conflict { saved: local, .. } => {
                    (Some(shown(local)), None)
                }
                Place::Nowhere => (None, None),
                Place::Refused(why) => (None, Some(why.clone())),
            };
            json!({
                "path": path,
                "change": schema::short_name("ChangeKind", kind.as_str_name()),
                "local_path": local,
                "conflict": matches!(place, Place::Conflict { .. }),
                "error": error,
            })
        };
        let left_out = |it: &LeftOut| {
            let reason = schema::short_name("LeftOutReason", it.reason().as_str_name());
            json!({ "path": it.path, "reason": reason })
        };
        result["files"] = self.files.iter().map(file).collect();
        result["left_out"] = self.left_out.iter().map(left_out).collect();
        result["files_error"] = self.error.clone().into();
    }
}

fn shown(path: &Path) -> String {
    path.strip_prefix(".").unwrap_or(path).display().to_string()
}
