//! Fork and rewind: the conversation and the files as they were at the end of a turn.
//!
//! A state forgets what it has summarised, so finding a moment takes a fresh fold. A rewind logs
//! what it returns to, and later folds stay one pass.

use std::sync::Arc;

use berth_api::v1::event::Kind;
use berth_api::v1::{Event, Message, RewindScope, SessionRewound};

use crate::seams::notice;
use crate::{Events, Rejection, State};

/// Reads a log for one moment in it.
pub struct Search {
    state: State,
    /// `None` for the present, less any turn in flight.
    turn: Option<i32>,
    found: Option<Moment>,
}

#[derive(Clone)]
pub struct Moment {
    /// Without its messages.
    point: SessionRewound,
    messages: Vec<Arc<Message>>,
    /// False if the checkpoint of that time failed.
    pub has_files: bool,
}

impl Search {
    pub fn new(turn: Option<i32>) -> Self {
        Self { state: State::default(), turn, found: None }
    }

    pub fn apply(&mut self, event: &Event) {
        if let Some(Kind::TurnStarted(started)) = &event.kind
            && self.turn.is_none_or(|turn| (turn, started.turn) == (0, 1))
        {
            self.found = Some(Moment::of(&self.state));
        }
        self.state.apply(event);
        if matches!(&event.kind, Some(Kind::TurnEnded(result)) if self.turn == Some(result.turn)) {
            self.found = Some(Moment::of(&self.state));
        }
    }

    pub fn head(&self) -> i64 {
        self.state.head
    }

    /// Whether an idle session's sandbox is still being saved, started or stopped.
    pub fn is_settling(&self) -> bool {
        self.state.turn.is_none() && self.state.sandbox.is_busy()
    }

    /// `None` if that turn has not ended.
    pub fn moment(self) -> Option<Moment> {
        let is_now = self.state.turn.is_none()
            && self.turn.is_none_or(|turn| turn == 0 && self.state.turns == 0);
        if is_now { Some(Moment::of(&self.state)) } else { self.found }
    }
}

impl Moment {
    fn of(state: &State) -> Self {
        let point = SessionRewound {
            turn: state.turns,
            through_sequence: state.head,
            checkpoint: state.sandbox.newest_checkpoint(),
            goal: state.goal().cloned(),
            task_frame: Some(state.frame.task.clone()),
            ..Default::default()
        };
        let messages = state.conversation.messages().to_vec();
        Self { point, messages, has_files: !state.sandbox.files.have_failed() }
    }

    pub fn rewind(self, scope: RewindScope) -> SessionRewound {
        let messages = self.messages.into_iter().filter(|_| scope != RewindScope::Files);
        SessionRewound {
            scope: scope.into(),
            messages: messages.map(Arc::unwrap_or_clone).collect(),
            checkpoint: self.point.checkpoint.filter(|_| scope != RewindScope::Conversation),
            ..self.point
        }
    }
}

/// The files go back by giving the sandbox up: the next one starts from the checkpoint.
pub fn rewind(state: &State, rewound: SessionRewound) -> Result<Events, Rejection> {
    if state.has_turns_to_run() || state.sandbox.is_busy() {
        return Err(Rejection::Busy);
    }
    let (release, warning) = match rewound.scope() {
        RewindScope::Conversation => {
            (None, Some("The files may hold changes that this conversation does not show.".into()))
        }
        RewindScope::Files => (
            state.sandbox.discard(),
            Some(format!(
                "The files have been put back as they were after turn {}; later changes are gone.",
                rewound.turn
            )),
        ),
        RewindScope::Both | RewindScope::Unspecified => (state.sandbox.discard(), None::<String>),
    };
    let warning = warning.map(|text| notice("rewind", text));
    Ok(release.into_iter().chain([Kind::SessionRewound(rewound)]).chain(warning).collect())
}
