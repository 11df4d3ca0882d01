//! The files that an outcome is judged against.
//!
//! They stay the same from the first try until a turn meets its outcome, or what the agent did to a
//! protected path would come to count as given. Only an upload changes them, and then only the files
//! that it wrote. A fork or a rewind has the baseline of the time that it goes back to.

use std::collections::BTreeMap;

use berth_api::v1::event::Kind;
use berth_api::v1::{BaselineAmending, Checkpoint, OutcomeOpened, RewindScope, StopReason};

use super::await_sandbox;
use crate::seams::notice_ahead;
use crate::tools::Builtin;
use crate::turn::{Turn, stop};
use crate::{EffectId, Events, State};

const TOPIC: &str = "baseline";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Baseline {
    /// Each change, with its event's sequence. `None` while no outcome is unmet.
    history: Vec<(i64, Option<OutcomeOpened>)>,
    /// Files that are yet to be taken in, each with the event of its upload.
    uploads: BTreeMap<String, i64>,
    /// The event that began the latest amendment.
    amending: i64,
    /// Whether an upload could not be taken in, and nobody has been told.
    has_missed: bool,
    /// Whether the agent may have written since a transfer that is still running began.
    overlaps_transfer: bool,
}

impl Baseline {
    /// The starting point of the outcome that has not been met, if there is one.
    pub fn unmet(&self) -> Option<&OutcomeOpened> {
        self.history.last()?.1.as_ref()
    }

    pub fn checkpoint(&self) -> Option<Checkpoint> {
        self.unmet()?.checkpoint.clone()
    }

    /// The files of the amendment in hand.
    pub fn amended_paths(&self) -> Vec<String> {
        let earlier = self.uploads.iter().filter(|(_, sequence)| **sequence < self.amending);
        earlier.map(|(path, _)| path.clone()).collect()
    }

    fn set(&mut self, id: EffectId, opened: Option<OutcomeOpened>) {
        if self.unmet() != opened.as_ref() {
            self.history.push((id.0, opened));
        }
    }

    fn restart(&mut self, id: EffectId, opened: Option<OutcomeOpened>) {
        self.set(id, opened);
        self.uploads.clear();
        self.has_missed = false;
    }

    /// The uploaded files may no longer be as they were sent.
    fn miss_uploads(&mut self) {
        self.has_missed |= !self.uploads.is_empty();
        self.uploads.clear();
    }
}

/// Runs before the sandbox takes the event in.
pub fn apply(state: &mut State, kind: &Kind, id: EffectId) {
    let State { baseline, turn, sandbox, .. } = state;
    let is_working = turn
        .as_ref()
        .is_some_and(|turn| turn.holds_sandbox() || turn.calls.use_sandbox(&turn.catalog));
    if sandbox.holds.is_empty() {
        baseline.overlaps_transfer = false;
    }
    baseline.overlaps_transfer |= is_working;
    match kind {
        Kind::OutcomeOpened(opened) => baseline.set(id, Some(opened.clone())),
        // A verdict alone settles nothing, since a steer can send the agent back to work.
        Kind::TurnEnded(result) if result.success && result.evaluation.is_some() => {
            baseline.restart(id, None)
        }
        Kind::SessionRewound(rewound) if rewound.scope() != RewindScope::Conversation => {
            let then = baseline.history.iter().rfind(|(at, _)| *at <= rewound.through_sequence);
            baseline.restart(id, then.and_then(|(_, opened)| opened.clone()));
        }
        Kind::WorkspaceChanged(changed) if baseline.unmet().is_some() => {
            baseline.uploads.extend(changed.uploaded_paths.iter().map(|path| (path.clone(), id.0)));
            if baseline.overlaps_transfer {
                baseline.miss_uploads();
            }
        }
        Kind::ToolCallStarted(started)
            if !started.boot_id.is_empty()
                && !Builtin::named(&started.name).is_some_and(Builtin::is_read_only) =>
        {
            baseline.miss_uploads()
        }
        Kind::ThreadStarted(started) if started.shares_workspace => baseline.miss_uploads(),
        Kind::SandboxReleased(_) if !sandbox.files.are_saved() => baseline.miss_uploads(),
        Kind::BaselineAmending(_) => baseline.amending = id.0,
        Kind::BaselineAmended(amended) if amended.error.is_empty() => {
            baseline.has_missed |= amended.skipped_paths > 0;
            let began = baseline.amending;
            baseline.uploads.retain(|_, sequence| *sequence > began);
        }
        Kind::NoticeAdded(notice) if notice.topic == TOPIC => baseline.has_missed = false,
        _ => {}
    }
}

/// Takes uploads in before the agent can change them, and so also in a turn with no outcome.
pub fn amend(state: &State, turn: &Turn) -> Option<Events> {
    if turn.judging.is_inspecting() {
        return Some(Vec::new());
    }
    if state.baseline.uploads.is_empty() {
        return None;
    }
    if let Some(error) = &turn.judging.amend_error {
        turn.options.outcome.as_ref()?;
        let error = format!(
            "the uploaded files could not be added to those that the checks start from: {error}"
        );
        return Some(vec![stop(StopReason::EvaluationError, error)]);
    }
    await_sandbox(state).or_else(|| {
        let snapshot_id = state.mint(state.active_time);
        let snapshot_store_id = state.sandbox.location()?.snapshot_store_id;
        let checkpoint = Some(Checkpoint { snapshot_id, snapshot_store_id });
        Some(vec![Kind::BaselineAmending(BaselineAmending { checkpoint })])
    })
}

pub fn report_missed(state: &State) -> Option<Kind> {
    let text = "Some uploaded files are not among those that protected paths are put back from, since \
        they came while you were working, or with too many others. The user can upload the ones that \
        matter again, between turns.";
    state.baseline.has_missed.then(|| notice_ahead(TOPIC, text))
}

#[cfg(test)]
mod tests {
    use berth_api::v1::{
        BaselineAmended, Evaluation, SessionForked, SessionRewound, ToolCallStarted, TurnResult,
        WorkspaceChanged,
    };

    use super::*;

    fn after(events: &[Kind]) -> Baseline {
        let mut state = State::default();
        for (sequence, kind) in (1..).zip(events) {
            apply(&mut state, kind, EffectId(sequence));
        }
        state.baseline
    }

    fn opened() -> Kind {
        Kind::OutcomeOpened(OutcomeOpened::default())
    }

    fn ended(success: bool, is_judged: bool) -> Kind {
        let evaluation = is_judged.then(Evaluation::default);
        Kind::TurnEnded(TurnResult { success, evaluation, ..Default::default() })
    }

    fn uploaded(path: &str) -> Kind {
        Kind::WorkspaceChanged(WorkspaceChanged { uploaded_paths: vec![path.into()] })
    }

    #[test]
    fn only_a_turn_that_ends_with_its_outcome_met_gives_up_the_baseline() {
        assert!(after(&[opened(), ended(true, true)]).unmet().is_none());
        for kind in [
            ended(false, true),
            ended(true, false),
            uploaded("/workspace/a"),
            Kind::WorkspaceChanged(WorkspaceChanged::default()),
            Kind::SessionForked(SessionForked::default()),
        ] {
            assert!(after(&[opened(), kind.clone()]).unmet().is_some(), "{kind:?}");
        }
    }

    #[test]
    fn a_rewind_has_the_baseline_of_its_time() {
        for (through_sequence, is_unmet) in [(0, false), (2, true), (3, false)] {
            let rewound =
                Kind::SessionRewound(SessionRewound { through_sequence, ..Default::default() });
            let log = [opened(), ended(false, true), ended(true, true), opened(), rewound];
            assert_eq!(after(&log).unmet().is_some(), is_unmet, "{through_sequence}");
        }
    }

    #[test]
    fn an_upload_waits_for_an_amendment_that_began_after_it_unless_the_agent_runs_first() {
        let mut log = vec![
            opened(),
            uploaded("early"),
            Kind::BaselineAmending(BaselineAmending::default()),
            uploaded("late"),
        ];
        assert_eq!(after(&log).amended_paths(), ["early"]);
        log.push(Kind::BaselineAmended(BaselineAmended::default()));
        assert_eq!(Vec::from_iter(after(&log).uploads.keys()), ["late"]);
        log.push(Kind::ToolCallStarted(ToolCallStarted {
            name: "bash".into(),
            boot_id: "boot".into(),
            ..Default::default()
        }));
        let baseline = after(&log);
        assert!(baseline.uploads.is_empty() && baseline.has_missed);
    }
}
