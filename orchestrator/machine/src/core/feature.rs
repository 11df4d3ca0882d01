//! The interface between the core and a feature.
//!
//! Every method has a default that does nothing, so a feature implements only what it needs. The
//! core asks the features in the order in which the session lists them.
//!
//! Only [`Feature::apply`] is replayed. It must record what the event says and decide nothing: no
//! tool catalog, argument parsing, default or text for the model. Every other method may change
//! between releases, because what it decides is written to the log.

use std::sync::Arc;

use berth_api::v1::event::Kind;
use berth_api::v1::{
    Message, MessageReceived, ModelSettings, PendingAction, Session, SessionRewound,
    SideCallPurpose, SideCallStarted, TurnOptions, TurnResult,
};

use super::calls::OpenCall;
use super::effect::AnyResult;
use super::limits::Budget;
use super::side_calls::{Fit, Question};
use super::tools::{SandboxTool, Tool};
use super::{Effect, EffectId, EffectResult, Entry, Events, State, Turn};
use crate::command::{Command, Rejection, SendMessage};

/// A feature is a unit struct. Its state is in the session's [slots](super::slots).
#[allow(unused_variables, reason = "the names document the parameters")]
pub trait Feature: Sync {
    // The log.

    /// Records an event. The core has not applied it yet, but a fork or rewind has already cleared
    /// the slots that it ends.
    fn apply(&self, state: &mut State, entry: Entry) {}

    /// Adds the feature's own fields to a new event that another module made.
    fn annotate(&self, state: &State, kind: &mut Kind) {}

    /// Writes down what a rewind to the present moment must restore.
    fn save_point(&self, state: &State, point: &mut SessionRewound) {}

    // Decisions.

    /// Handles or refuses a command. `None` leaves it to the next feature, and then to the core.
    fn command(&self, state: &State, command: &Command) -> Option<Result<Events, Rejection>> {
        None
    }

    /// Says whether the turn may cross a boundary.
    fn rule(&self, at: Boundary, state: &State, turn: &Turn) -> Ruling {
        Ruling::Pass
    }

    /// The next events of work that belongs to no turn.
    fn background(&self, priority: Priority, state: &State) -> Option<Events> {
        None
    }

    /// Events to log right after the end of a turn. The state still has the turn.
    fn after_turn(&self, state: &State, result: &TurnResult) -> Events {
        Vec::new()
    }

    // Effects.

    /// Adds the effects that the feature has started and that have not ended.
    fn pending(&self, state: &State, effects: &mut Vec<(EffectId, Effect)>) {}

    /// Turns the result of one of those effects into events.
    fn settle(&self, state: &State, id: EffectId, result: EffectResult) -> Events {
        Vec::new()
    }

    /// Turns a finding that came with another effect's result into events.
    fn observe(&self, state: &State, finding: &AnyResult) -> Events {
        Vec::new()
    }

    /// Sets the flags that describe the feature's work in progress. It clears none.
    fn activity(&self, state: &State, activity: &mut Activity) {}

    // What the model sees.

    /// Adds to the system prompt, which stays fixed for a context epoch.
    fn system_prompt(&self, state: &State, turn: &Turn, sections: &mut Sections) {}

    /// Adds what the model must be told again when older messages are replaced by a summary.
    fn reminders(&self, state: &State, sections: &mut Sections) {}

    /// Changes the messages of the next request. The conversation itself stays as it is.
    fn edit_request(&self, state: &State, messages: &mut Vec<Arc<Message>>) {}

    /// What to ask in a side call, if this feature started it.
    fn side_question(&self, state: &State, call: &SideCallStarted, fit: Fit) -> Option<Question> {
        None
    }

    /// Whether this feature answers such side calls in place of a model, as one of its own effects.
    fn answers_side_calls(&self, state: &State, purpose: SideCallPurpose) -> bool {
        false
    }

    // Tools.

    /// The feature's built-in tools.
    fn tools(&self) -> Vec<Tool> {
        Vec::new()
    }

    /// Tools that this session has learned of. Call [`State::refresh_tools`] when they change.
    fn discovered_tools(&self, state: &State) -> Vec<Tool> {
        Vec::new()
    }

    /// Removes tools from a turn's catalog, or pins their arguments.
    fn restrict_tools(&self, state: &State, turn: &Turn, tools: &mut Vec<Tool>) {}

    /// Judges a tool call before it starts. The arguments are exact, so they may hold secrets.
    fn gate(&self, state: &State, turn: &Turn, open: &OpenCall, arguments_json: &str) -> Verdict {
        Verdict::Allow
    }

    /// Whether this tool's results must pass [`Self::review_result`] before anyone sees them.
    fn holds_results(&self, state: &State, tool: &str) -> bool {
        false
    }

    fn review_result(&self, state: &State, open: &OpenCall) -> Review {
        Review::Passed
    }

    /// Where the feature will put the full text of a result that is truncated for the model.
    fn full_result_path(&self, state: &State, call_id: &str) -> Option<String> {
        None
    }

    // Input and output.

    /// Rewrites or refuses a client's message before it is logged.
    fn screen_message(&self, state: &State, send: &mut SendMessage) {}

    /// Whether a queued message may reach the model.
    fn review_message(&self, state: &State, message: &MessageReceived) -> Review {
        Review::Passed
    }

    /// Rewrites or blocks text from outside the session that is about to reach the model.
    fn screen_input(&self, state: &State, text: String) -> Result<String, Blocked> {
        Ok(text)
    }

    /// Rewrites or blocks the model's words before clients see them.
    fn screen_output(&self, state: &State, text: String) -> Result<String, Blocked> {
        Ok(text)
    }

    /// How the model's replies are checked. Clients see none of a checked reply until it passes.
    fn output_check(&self, state: &State) -> OutputCheck {
        OutputCheck::None
    }

    /// The last check of a held answer. Gives the text to release, or the event that stops the turn.
    fn release(&self, state: &State, turn: &Turn, text: String) -> Result<String, Box<Kind>> {
        Ok(text)
    }

    // Budgets and status.

    /// Adds the models that the feature may call in a turn with these options, as they were chosen.
    /// They are then looked up in the catalog, and need prices if the turn has a cost limit.
    fn other_models(&self, state: &State, options: &TurnOptions, models: &mut Vec<ModelSettings>) {}

    /// Reserves part of the turn's budget, or lowers it.
    fn budget(&self, state: &State, budget: &mut Budget) {}

    /// What the feature needs from a client before the turn can go on.
    fn pending_actions(&self, state: &State) -> Vec<PendingAction> {
        Vec::new()
    }

    /// Fills in the feature's fields of the session as clients list it.
    fn describe(&self, state: &State, session: &mut Session) {}
}

/// The points at which a turn consults the features, in the order in which it reaches them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Boundary {
    /// A model call is due. The model and the tools can still change.
    PrepareStep,
    /// The system prompt and tools are fixed. This is the place for notices.
    BeforeModelCall,
    /// A tool call is about to start in the running sandbox.
    BeforeSandboxCall,
    /// The model has answered, and a queued steering message is about to send it back to work.
    BeforeSteering,
    /// Cheap checks of whether the agent has finished.
    CheckAnswer,
    /// Expensive checks, of an answer that passed the cheap ones.
    JudgeAnswer,
    /// The answer has been released to clients. If every feature passes, the turn completes.
    AfterAnswer,
    /// The turn is stopping, for any reason. This is the place to cancel work.
    Stopping,
    /// Nothing is in flight and the files are saved. If every feature passes, the turn ends.
    BeforeTurnEnds,
}

/// A feature's answer at a [`Boundary`]. After `Emit`, every feature is asked again.
pub enum Ruling {
    Pass,
    Emit(Events),
}

impl Ruling {
    /// The turn must wait for something that the feature has already started.
    pub const WAIT: Self = Self::Emit(Vec::new());

    /// `None` for a pass, and no events for a wait.
    pub fn events(self) -> Option<Events> {
        match self {
            Self::Pass => None,
            Self::Emit(events) => Some(events),
        }
    }
}

impl From<Option<Events>> for Ruling {
    fn from(events: Option<Events>) -> Self {
        events.map_or(Self::Pass, Self::Emit)
    }
}

/// When background work is decided, relative to turns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    /// Before the running turn advances.
    First,
    /// Only while no turn is running, and before the next one starts.
    BetweenTurns,
    /// When nothing else is due.
    Last,
}

/// What the features' work in progress means for the core.
#[derive(Clone, Copy, Debug, Default)]
pub struct Activity {
    /// The session needs a driver even with no turn running.
    pub needs_driver: bool,
    /// A stopping turn cannot end yet.
    pub keeps_turn_open: bool,
    /// The turn cannot go on if the sandbox fails to start.
    pub needs_sandbox: bool,
    /// The sandbox cannot be checkpointed in the background, parked or released.
    pub uses_sandbox: bool,
    /// Files are being written, so no checkpoint can start at all.
    pub writes_files: bool,
    /// Other sessions are working for the turn. They wake this one when they have news.
    pub has_delegates: bool,
    /// At least one of those is not waiting for a client.
    pub has_working_delegates: bool,
    /// At least one of those is in this session's sandbox.
    pub shares_sandbox: bool,
}

/// Paragraphs of text for the model, in the order in which the features add them.
#[derive(Default)]
pub struct Sections {
    pub main: Vec<String>,
    /// These go after all other text, where they carry the most weight.
    pub closing: Vec<String>,
}

/// A gate's answer about a tool call, from the most lenient to the strictest.
pub enum Verdict {
    Allow,
    /// A person must approve the call, for this reason.
    Ask(String),
    /// The gate cannot decide yet. These events start a consultation; none if it is under way.
    Consult(Events),
    /// The call is forbidden, and the model is given this reason.
    Deny(String),
    /// The call cannot work, and the model is given this text.
    Refuse(String),
}

impl Verdict {
    /// Of equally strict verdicts, the last one wins.
    pub fn strictest(verdicts: impl Iterator<Item = Self>) -> Self {
        let strictness = |verdict: &Self| match verdict {
            Self::Allow => 0,
            Self::Ask(_) => 1,
            Self::Consult(_) => 2,
            Self::Deny(_) => 3,
            Self::Refuse(_) => 4,
        };
        verdicts.max_by_key(strictness).unwrap_or(Self::Allow)
    }
}

/// Whether a message or a tool result may be passed on.
#[derive(Debug, PartialEq)]
pub enum Review {
    Passed,
    /// These events start the review; none if it is under way.
    Pending(Events),
    Denied(String),
}

impl Review {
    /// The first review that has not passed.
    pub fn all(mut reviews: impl Iterator<Item = Self>) -> Self {
        reviews.find(|review| *review != Self::Passed).unwrap_or(Self::Passed)
    }
}

/// Why a text may not be passed on.
#[derive(Clone, Debug, PartialEq)]
pub struct Blocked(pub String);

/// From the weakest to the strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum OutputCheck {
    None,
    /// The machine checks it, so other words of the model's can be checked on the spot.
    Local,
    /// An outside service checks it, so words that the service has not seen stay hidden.
    Remote,
}

/// The events of the first feature that does not pass. They are empty if it waits.
pub fn consult(at: Boundary, state: &State, turn: &Turn) -> Option<Events> {
    state.features().find_map(|feature| feature.rule(at, state, turn).events())
}

impl State {
    pub(crate) fn activity(&self) -> Activity {
        let mut activity = Activity::default();
        for feature in self.features() {
            feature.activity(self, &mut activity);
        }
        activity
    }

    /// Whether the results of some sandbox tool must pass a review before anyone sees them.
    pub(crate) fn reviews_sandbox_results(&self) -> bool {
        let is_reviewed = |name| self.features().any(|feature| feature.holds_results(self, name));
        SandboxTool::ALL.map(SandboxTool::name).into_iter().any(is_reviewed)
    }

    pub(crate) fn screen_input(&self, text: String) -> Result<String, Blocked> {
        self.features().try_fold(text, |text, feature| feature.screen_input(self, text))
    }

    pub(crate) fn screen_output(&self, text: String) -> Result<String, Blocked> {
        self.features().try_fold(text, |text, feature| feature.screen_output(self, text))
    }

    pub(crate) fn output_check(&self) -> OutputCheck {
        let checks = self.features().map(|feature| feature.output_check(self));
        checks.max().unwrap_or(OutputCheck::None)
    }

    /// What the model must be told again beside a summary.
    pub(crate) fn reminders(&self) -> Vec<String> {
        let mut sections = Sections::default();
        for feature in self.features() {
            feature.reminders(self, &mut sections);
        }
        [sections.main, sections.closing].concat()
    }
}
