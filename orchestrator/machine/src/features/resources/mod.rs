//! The files and repositories that a client has given to the session, and the folder for its outputs.
//!
//! The list is history, so a rewind keeps it. `mounting` makes the sandbox match it.

mod mounting;
mod prompt;
#[cfg(test)]
mod tests;

use std::path::Path;

use berth_api::v1::event::Kind;
use berth_api::v1::session_resource::Kind as ResourceKind;
use berth_api::v1::{
    FileResource, RepositoryResource, ResourceChanged, Session, SessionCreated, SessionResource,
};

pub use self::mounting::{Change, Work, WorkResult};
use crate::command::{Command, Rejection};
use crate::core::effect::{Effect, EffectId, EffectResult};
use crate::core::feature::Sections;
use crate::core::slots::slot;
use crate::core::{Activity, Boundary, Entry, Events, Feature, Ruling, State, Turn};

pub const MAX_FILES: usize = 500;
pub const UPLOADS_FOLDER: &str = "/mnt/session/uploads";
pub const OUTPUTS_FOLDER: &str = "/mnt/session/outputs";
const DEFAULT_WORKDIR: &str = "/workspace";

pub(crate) struct Resources;

/// In the order in which they were given.
#[derive(Clone, Debug, Default, PartialEq)]
struct Given(Vec<SessionResource>);
slot!(Given, Lineage);

impl Feature for Resources {
    fn apply(&self, state: &mut State, entry: Entry) {
        let time = Some(entry.time.into());
        match entry.kind {
            Kind::SessionCreated(created) => {
                let given = repositories(created).chain(created.files.iter().cloned());
                let dated = |it| SessionResource { create_time: time, update_time: time, ..it };
                let given = Vec::from_iter(given.map(dated));
                if !given.is_empty() {
                    *state.get_mut() = Given(given);
                }
            }
            Kind::ResourceChanged(ResourceChanged { resource: Some(resource), removed }) => {
                let Given(given) = state.get_mut();
                match given.iter().position(|it| it.resource_id == resource.resource_id) {
                    Some(index) if *removed => drop(given.remove(index)),
                    Some(index) => given[index].update_time = time,
                    None => given.push(SessionResource {
                        create_time: time,
                        update_time: time,
                        ..resource.clone()
                    }),
                }
            }
            _ => {}
        }
        mounting::apply(state, entry);
        prompt::apply(state, entry.kind);
    }

    fn command(&self, state: &State, command: &Command) -> Option<Result<Events, Rejection>> {
        let Command::ChangeResource(change) = command else { return None };
        Some(check(state, change).map(|()| vec![Kind::ResourceChanged(*change.clone())]))
    }

    fn rule(&self, at: Boundary, state: &State, turn: &Turn) -> Ruling {
        match at {
            Boundary::BeforeSandboxCall => mounting::rule(state),
            Boundary::BeforeModelCall => prompt::notice(state, turn).map(|it| vec![it]).into(),
            _ => Ruling::Pass,
        }
    }

    fn pending(&self, state: &State, effects: &mut Vec<(EffectId, Effect)>) {
        effects.extend(mounting::pending(state));
    }

    fn settle(&self, _: &State, _: EffectId, result: EffectResult) -> Events {
        let Some(WorkResult(mounted)) = result.get() else { return Vec::new() };
        vec![Kind::ResourcesMounted(mounted.clone())]
    }

    fn activity(&self, state: &State, activity: &mut Activity) {
        if mounting::is_in_flight(state) {
            activity.needs_driver = true;
            activity.uses_sandbox = true;
            activity.writes_files = true;
        }
    }

    fn system_prompt(&self, state: &State, turn: &Turn, sections: &mut Sections) {
        sections.main.extend(prompt::outputs(state, turn));
    }

    fn reminders(&self, state: &State, sections: &mut Sections) {
        sections.main.extend(prompt::reminder(state));
    }

    fn describe(&self, state: &State, session: &mut Session) {
        session.resources.clone_from(&state.get::<Given>().0);
    }
}

/// Whether a file at one of these paths would replace what is at the other, or stand in its way.
pub fn overlap(a: &str, b: &str) -> bool {
    let clash = |a: &str, b: &str| Path::new(a).starts_with(b) || Path::new(b).starts_with(a);
    clash(a, b) || clash(&fallback(a), b) || clash(a, &fallback(b))
}

/// Where a file goes if the sandbox's user may not write at its own path.
pub fn fallback(path: &str) -> String {
    format!("{UPLOADS_FOLDER}{path}")
}

/// The entry of `ResourcesMounted.moved` for a file that went to its fallback. A stored log is
/// matched against this, so the wording must stay.
pub fn moved_note(path: &str) -> String {
    format!("{path} cannot be written, so that file is at {}", fallback(path))
}

pub fn repository_id(index: usize) -> String {
    format!("sesrsc_repository_{index}")
}

pub fn file_of(resource: &SessionResource) -> Option<&FileResource> {
    match &resource.kind {
        Some(ResourceKind::File(file)) => Some(file),
        _ => None,
    }
}

/// The session's files, each with its path.
fn files(state: &State) -> impl Iterator<Item = (&String, &FileResource)> {
    state.get::<Given>().0.iter().filter_map(|it| Some((&it.path, file_of(it)?)))
}

fn check(state: &State, change: &ResourceChanged) -> Result<(), Rejection> {
    let Some(resource) = &change.resource else { return Err(Rejection::Internal) };
    let Given(given) = state.get();
    if given.iter().any(|it| it.resource_id == resource.resource_id) {
        return Ok(());
    }
    if change.removed || file_of(resource).is_none() {
        return Err(Rejection::NoSuchResource);
    }
    // A file may go inside a repository, but not in its place.
    let is_in_the_way = |it: &SessionResource| match file_of(it) {
        Some(_) => overlap(&it.path, &resource.path),
        None => Path::new(&it.path).starts_with(&resource.path),
    };
    if given.iter().any(is_in_the_way) {
        return Err(Rejection::PathTaken);
    }
    if files(state).count() >= MAX_FILES { Err(Rejection::TooManyFiles) } else { Ok(()) }
}

/// A new session's repositories, as resources with no times.
pub fn repositories(created: &SessionCreated) -> impl Iterator<Item = SessionResource> {
    let all = match &created.repositories[..] {
        [] => created.repository.as_slice(),
        all => all,
    };
    let workdir = match &created.environment {
        Some(environment) if !environment.workdir.is_empty() => &environment.workdir,
        _ => DEFAULT_WORKDIR,
    };
    all.iter().enumerate().map(move |(index, repository)| SessionResource {
        resource_id: repository_id(index),
        path: match repository.path.as_str() {
            "" => workdir.into(),
            path => format!("{}/{path}", workdir.trim_end_matches('/')),
        },
        kind: Some(ResourceKind::Repository(RepositoryResource {
            url: repository.url.clone(),
            r#ref: repository.r#ref.clone(),
        })),
        ..Default::default()
    })
}
