//! The baseline: the files that an outcome is judged against.
//!
//! It stays the same from the first try until a turn meets its outcome. Otherwise the agent's changes
//! to a protected path would come to count as given. Only an upload changes it, and then only by the
//! bytes that were sent. A fork or a rewind has the baseline of the time that it goes back to.
//!
//! A client's write, a fork or a rewind of the files whose event lacks `keeps_baseline` ends the
//! baseline. Berth 0.1.0 logged only such events.

use std::collections::{BTreeMap, BTreeSet};

use berth_api::v1::event::Kind;
use berth_api::v1::{
    BaselineAmending, Checkpoint, OutcomeOpened, RewindScope, SessionRewound, StopReason,
    UploadedFile,
};

use super::evaluation::Judging;
use super::{await_sandbox, copy};
use crate::core::notice::notice_ahead;
use crate::core::slots::slot;
use crate::core::turn::stop;
use crate::core::{EffectId, Events, State, Turn};

const TOPIC: &str = "baseline";
/// How many files a notice names.
const MAX_NAMED: usize = 10;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Baseline {
    now: Version,
    /// As it was at each moment that a rewind can go back to, oldest first.
    past: Vec<Past>,
    /// The uploads of the amendment in progress.
    amending: Vec<Upload>,
    /// Whether the running turn is judged against it.
    is_in_use: bool,
    ends_with_turn: bool,
}
// It has its own history, from which a rewind restores it.
slot!(Baseline, Lineage);

#[derive(Clone, Debug, Default, PartialEq)]
struct Version {
    /// `None` while no outcome is unmet.
    opened: Option<OutcomeOpened>,
    /// Uploads that have not been added yet, by path.
    uploads: BTreeMap<String, Upload>,
    /// Uploads that could not be added, and that the model has not been told of.
    missed: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq)]
struct Upload {
    sequence: i64,
    file: UploadedFile,
}

#[derive(Clone, Debug, PartialEq)]
struct Past {
    sequence: i64,
    version: Version,
    /// For the moment before a rewind: the latest turn, and the files.
    left: Option<(i32, Option<Checkpoint>)>,
}

impl Baseline {
    /// The starting point of the outcome that has not been met, if there is one.
    pub fn unmet(&self) -> Option<&OutcomeOpened> {
        self.now.opened.as_ref()
    }

    pub fn checkpoint(&self) -> Option<Checkpoint> {
        self.unmet()?.checkpoint.clone()
    }

    /// The files of the amendment in progress.
    pub fn amended_files(&self) -> Vec<UploadedFile> {
        self.amending.iter().map(|upload| upload.file.clone()).collect()
    }

    /// The version that belongs with the files that a rewind restores.
    fn restored_by(&self, rewound: &SessionRewound) -> Version {
        let through = rewound.through_sequence;
        let Some(then) = self.past.iter().rfind(|past| past.sequence <= through) else {
            return Version::default();
        };
        // Going back to the latest turn gives the files as a rewind left them, with later uploads.
        let files = Some((rewound.turn, rewound.checkpoint.clone()));
        let as_left = self.past.iter().rfind(|past| {
            past.sequence > through
                && past.left == files
                && past.version.opened == then.version.opened
                && !past.version.uploads.is_empty()
        });
        as_left.unwrap_or(then).version.clone()
    }

    fn end_turn(&mut self, id: EffectId, is_met: bool) {
        if is_met || self.ends_with_turn {
            self.now = Version::default();
        }
        self.is_in_use = false;
        self.ends_with_turn = false;
        if self.past.last().is_none_or(|last| last.version != self.now) {
            self.past.push(Past { sequence: id.0, version: self.now.clone(), left: None });
        }
    }

    /// An upload that was sent again meanwhile waits for the next amendment.
    fn finish_amending(&mut self, skipped_paths: &[String]) {
        let skipped = BTreeSet::from_iter(skipped_paths);
        for upload in std::mem::take(&mut self.amending) {
            let path = &upload.file.path;
            if self.now.uploads.get(path) == Some(&upload) {
                self.now.uploads.remove(path);
                if skipped.contains(path) {
                    self.now.missed.insert(upload.file.path);
                }
            }
        }
    }
}

pub fn apply(state: &mut State, kind: &Kind, id: EffectId) {
    let left = match kind {
        Kind::SessionRewound(_) => {
            Some((state.lineage.turns, state.workspace.files.last_checkpoint()))
        }
        _ => None,
    };
    let baseline = state.get_mut::<Baseline>();
    match kind {
        Kind::OutcomeOpened(opened) => {
            baseline.now.opened = Some(opened.clone());
            baseline.is_in_use = true;
        }
        // A verdict alone settles nothing, since a steer can send the agent back to work.
        Kind::TurnEnded(result) => {
            baseline.end_turn(id, result.success && result.evaluation.is_some())
        }
        Kind::SessionForked(forked) if !forked.keeps_baseline => baseline.now = Version::default(),
        Kind::SessionRewound(rewound) => {
            let version = baseline.now.clone();
            if rewound.scope() != RewindScope::Conversation {
                baseline.now = if rewound.keeps_baseline {
                    baseline.restored_by(rewound)
                } else {
                    Version::default()
                };
            }
            baseline.past.push(Past { sequence: id.0 - 1, version, left });
        }
        Kind::WorkspaceChanged(changed) if !changed.keeps_baseline => {
            if baseline.is_in_use {
                baseline.ends_with_turn = true;
            } else {
                baseline.now = Version::default();
            }
        }
        Kind::WorkspaceChanged(changed) if baseline.unmet().is_some() => {
            for file in &changed.uploaded_files {
                baseline.now.missed.remove(&file.path);
                let upload = Upload { sequence: id.0, file: file.clone() };
                baseline.now.uploads.insert(file.path.clone(), upload);
            }
        }
        Kind::BaselineAmending(_) => {
            baseline.amending = baseline.now.uploads.values().cloned().collect()
        }
        Kind::BaselineAmended(amended) if amended.error.is_empty() => {
            baseline.finish_amending(&amended.skipped_paths)
        }
        Kind::NoticeAdded(notice) if notice.topic == TOPIC => baseline.now.missed.clear(),
        _ => {}
    }
}

/// Adds uploads to the baseline before the agent can change them, even in a turn with no outcome.
pub fn amend(state: &State, turn: &Turn) -> Option<Events> {
    if copy::is_in_use(state) {
        return Some(Vec::new());
    }
    if state.get::<Baseline>().now.uploads.is_empty() {
        return None;
    }
    if let Some(error) = &state.get::<Judging>().amend_error {
        turn.options.outcome.as_ref()?;
        let error = format!(
            "the uploaded files could not be added to those that the checks start from: {error}"
        );
        return Some(vec![stop(StopReason::EvaluationError, error)]);
    }
    await_sandbox(state, turn).or_else(|| {
        let snapshot_id = state.unique_id(state.session.active_time);
        let snapshot_store_id = state.workspace.location()?.snapshot_store_id;
        let checkpoint = Some(Checkpoint { snapshot_id, snapshot_store_id });
        Some(vec![Kind::BaselineAmending(BaselineAmending { checkpoint })])
    })
}

pub fn report_missed(state: &State) -> Option<Kind> {
    let missed = &state.get::<Baseline>().now.missed;
    if missed.is_empty() {
        return None;
    }
    let mut names = Vec::from_iter(missed.iter().take(MAX_NAMED).map(|path| format!("{path:?}")));
    if missed.len() > MAX_NAMED {
        names.push(format!("and {} more", missed.len() - MAX_NAMED));
    }
    let text = format!(
        "These uploads are not among the files that protected paths are put back from: {}. They were \
         changed after they were sent, or came as sparse files or with too many others. The user can \
         upload the ones that matter again.",
        names.join(", ")
    );
    Some(notice_ahead(TOPIC, text))
}

#[cfg(test)]
mod tests {
    use berth_api::v1::{BaselineAmended, Evaluation, SessionForked, TurnResult, WorkspaceChanged};

    use super::*;

    fn after(events: &[Kind]) -> State {
        let mut state = State::new("");
        for (sequence, kind) in (1..).zip(events) {
            apply(&mut state, kind, EffectId(sequence));
        }
        state
    }

    fn is_unmet(events: &[Kind]) -> bool {
        after(events).get::<Baseline>().unmet().is_some()
    }

    fn waiting(events: &[Kind]) -> Vec<String> {
        after(events).get::<Baseline>().now.uploads.keys().cloned().collect()
    }

    fn opened() -> Kind {
        Kind::OutcomeOpened(OutcomeOpened::default())
    }

    fn ended(success: bool, is_judged: bool) -> Kind {
        let evaluation = is_judged.then(Evaluation::default);
        Kind::TurnEnded(TurnResult { success, evaluation, ..Default::default() })
    }

    fn uploaded(paths: &[&str]) -> Kind {
        let file = |path: &&str| UploadedFile { path: path.to_string(), ..Default::default() };
        let uploaded_files = paths.iter().map(file).collect();
        Kind::WorkspaceChanged(WorkspaceChanged {
            uploaded_files,
            keeps_baseline: true,
            interim: false,
        })
    }

    /// To files that are unlike any other moment's.
    fn rewound(through_sequence: i64) -> Kind {
        Kind::SessionRewound(SessionRewound {
            through_sequence,
            checkpoint: Some(Checkpoint::default()),
            keeps_baseline: true,
            ..Default::default()
        })
    }

    #[test]
    fn only_a_turn_that_ends_with_its_outcome_met_gives_up_the_baseline() {
        assert!(!is_unmet(&[opened(), ended(true, true)]));
        for kind in [
            ended(false, true),
            ended(true, false),
            uploaded(&["/workspace/a"]),
            uploaded(&[]),
            Kind::SessionForked(SessionForked { keeps_baseline: true, ..Default::default() }),
        ] {
            assert!(is_unmet(&[opened(), ended(false, true), kind.clone()]), "{kind:?}");
        }
    }

    #[test]
    fn the_first_releases_writes_forks_and_rewinds_still_end_the_baseline() {
        let wrote = Kind::WorkspaceChanged(WorkspaceChanged::default());
        let rewind = |scope: RewindScope| {
            let scope = scope.into();
            Kind::SessionRewound(SessionRewound {
                through_sequence: 2,
                scope,
                ..Default::default()
            })
        };
        for (kind, is_kept) in [
            (wrote.clone(), false),
            (Kind::SessionForked(SessionForked::default()), false),
            (rewind(RewindScope::Both), false),
            (rewind(RewindScope::Files), false),
            (rewind(RewindScope::Conversation), true),
        ] {
            assert_eq!(
                is_unmet(&[opened(), ended(false, true), kind.clone()]),
                is_kept,
                "{kind:?}"
            );
        }
        // A turn that had begun was still judged against it.
        assert!(is_unmet(&[opened(), wrote.clone()]));
        assert!(!is_unmet(&[opened(), wrote, ended(false, true)]));
    }

    #[test]
    fn a_rewind_has_the_baseline_of_its_time() {
        for (through, expected) in [(0, false), (2, true), (3, false)] {
            let turns =
                [opened(), ended(false, true), ended(true, true), opened(), ended(false, true)];
            assert_eq!(
                is_unmet(&[&turns[..], &[rewound(through)]].concat()),
                expected,
                "{through}"
            );
        }
    }

    #[test]
    fn a_rewind_has_the_uploads_that_were_waiting_at_its_time() {
        let mut log =
            vec![opened(), uploaded(&["a"]), ended(false, true), uploaded(&["b"]), rewound(3)];
        assert_eq!(waiting(&log), ["a"]);
        log.push(rewound(4));
        assert_eq!(waiting(&log), ["a", "b"]);
    }

    #[test]
    fn a_skipped_upload_is_reported_once_unless_it_has_been_sent_again() {
        let mut log = vec![
            opened(),
            uploaded(&["changed", "resent", "taken"]),
            Kind::BaselineAmending(BaselineAmending::default()),
            uploaded(&["late", "resent"]),
        ];
        assert_eq!(after(&log).get::<Baseline>().amended_files().len(), 3);
        let skipped_paths = vec!["changed".into(), "resent".into()];
        log.push(Kind::BaselineAmended(BaselineAmended { skipped_paths, ..Default::default() }));
        assert_eq!(waiting(&log), ["late", "resent"]);
        assert_eq!(Vec::from_iter(after(&log).get::<Baseline>().now.missed.clone()), ["changed"]);
        log.push(report_missed(&after(&log)).unwrap());
        assert_eq!(report_missed(&after(&log)), None);
    }
}
