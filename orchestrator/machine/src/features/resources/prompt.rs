//! What the model is told of the session's files and of its outputs folder.

use berth_api::v1::ResourceChanged;
use berth_api::v1::event::Kind;

use super::{OUTPUTS_FOLDER, file_of, files};
use crate::core::notice::notice_ahead;
use crate::core::slots::slot;
use crate::core::{State, Turn};

const TOPIC: &str = "resources";
const PROBLEM_TOPIC: &str = "resources/problem";

/// Counts the changes to the files.
#[derive(Clone, Debug, Default, PartialEq)]
struct Version(u64);
slot!(Version, Lineage);

#[derive(Clone, Debug, Default, PartialEq)]
struct Told(u64);
slot!(Told, Conversation);

#[derive(Clone, Debug, Default, PartialEq)]
struct Unreported(Vec<String>);
slot!(Unreported, Lineage);

pub fn apply(state: &mut State, kind: &Kind) {
    match kind {
        Kind::SessionCreated(created) if !created.files.is_empty() => *state.get_mut() = Version(1),
        Kind::ResourceChanged(ResourceChanged { resource: Some(resource), .. })
            if file_of(resource).is_some() =>
        {
            state.get_mut::<Version>().0 += 1
        }
        Kind::ResourcesMounted(mounted) => {
            let problems = mounted.moved.iter().chain([&mounted.error]).filter(|it| !it.is_empty());
            state.get_mut::<Unreported>().0.extend(problems.cloned());
        }
        Kind::NoticeAdded(notice) if notice.topic == TOPIC => {
            *state.get_mut() = Told(state.get::<Version>().0)
        }
        Kind::NoticeAdded(notice) if notice.topic == PROBLEM_TOPIC => {
            state.get_mut::<Unreported>().0.clear()
        }
        _ => {}
    }
}

pub fn notice(state: &State, turn: &Turn) -> Option<Kind> {
    let Unreported(problems) = state.get();
    if !problems.is_empty() {
        let text = format!(
            "Not all of the user's files are where they should be:\n{}",
            problems.join("\n")
        );
        return Some(notice_ahead(PROBLEM_TOPIC, text));
    }
    if state.get::<Told>().0 == state.get::<Version>().0 || !turn.catalog(state).uses_sandbox() {
        return None;
    }
    let none = || "The user has taken back the files that they gave you.".into();
    Some(notice_ahead(TOPIC, list(state).unwrap_or_else(none)))
}

pub fn reminder(state: &State) -> Option<String> {
    if state.get::<Told>().0 == 0 { None } else { list(state) }
}

/// Names and paths are a client's text, so a file whose line a guardrail blocks is not named.
fn list(state: &State) -> Option<String> {
    let lines = files(state).filter_map(|(path, file)| {
        state
            .screen_input(format!("\n- {path} ({:?}, {} bytes)", file.filename, file.size_bytes))
            .ok()
    });
    let lines = String::from_iter(lines);
    (!lines.is_empty())
        .then(|| format!("These are now the files that the user has given you:{lines}"))
}

pub fn outputs(state: &State, turn: &Turn) -> Option<String> {
    // What a sub-agent writes in a sandbox of its own does not reach the user.
    let reaches_user = state.created.parent.is_none() || state.workspace.is_borrowed();
    (state.created.use_outputs_folder && reaches_user && turn.catalog(state).uses_sandbox())
        .then(|| format!("Save the files that the user should receive in {OUTPUTS_FOLDER}."))
}
