//! Runs one session for as long as its lease is held, without doing any I/O itself.
//!
//! A *shell* (the server, or the simulator) owns the store, the clock and the tasks, and repeats:
//!
//! 1. If [`Driver::should_read_inbox`], pass the unread commands to [`Driver::take_commands`].
//!    Before that, look up [`State::models_to_describe`] for [`Driver::models_described`].
//! 2. Commit the [`Batch`] from [`Driver::decide`], and report that with [`Driver::committed`].
//! 3. Unless the commit released the lease, carry out [`Driver::task_actions`].
//! 4. Unless the inbox should be read at once, wait for a task to end, for a new command, for
//!    [`Driver::alarm`] or for a shutdown, and tell the driver which it was.
//!
//! Guarantees:
//!
//! - No task starts before the event that calls for it is committed, and an effect has one task at most.
//! - A command is marked as taken in the same commit as its events.
//! - After [`Driver::stop`], no command is taken and no step starts. The lease is handed over as
//!   soon as the next replica would lose nothing by taking the session.
//! - After a panic, the running turn is aborted and the command that caused the panic is rejected.
//!
//! After a failed commit or a panic, the shell drops the driver and its tasks, replays the log and
//! makes a new driver, just as another replica would. Only the [`Recovery`] is kept.

mod attempt;
mod recovery;
mod tasks;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use berth_api::v1::event::Kind;
use berth_api::v1::{Event, ModelFacts, Session};

pub use self::attempt::{Attempt, SandboxError};
pub use self::recovery::Recovery;
use self::tasks::Tasks;
pub use self::tasks::{Task, TaskAction};
use super::{EffectId, EffectResult, Input, State, Time};
use crate::command::{Command, Rejection};

/// Far more events than any real batch has. A machine that reaches it is deciding in a loop.
const MAX_BATCH_EVENTS: usize = 100_000;

pub struct Driver {
    state: Box<State>,
    /// The events that `state` has applied and that are not yet committed.
    events: Vec<Event>,
    taken: Vec<Taken>,
    tasks: Tasks,
    may_have_commands: bool,
    is_stopping: bool,
}

/// What the shell must commit, all or nothing, before it acts.
#[derive(Debug)]
pub struct Batch {
    pub events: Vec<Event>,
    pub taken: Vec<Taken>,
    /// The session after `events`.
    pub summary: Session,
    /// Whether the session needs a driver even if its inbox is empty.
    pub is_busy: bool,
    /// Whether to release the lease even though the session has work.
    pub hands_over: bool,
}

/// A command that was read from the inbox.
#[derive(Clone, Debug, PartialEq)]
pub struct Taken {
    pub position: i64,
    /// The head of the log when the command was read.
    pub head: i64,
    /// The turn that was running then, or 0.
    pub turn: i32,
    pub rejection: Option<Rejection>,
}

impl Driver {
    /// Takes over a session. `state` has replayed the whole log.
    pub fn resume(state: Box<State>, recovery: &mut Recovery, now: Time) -> Self {
        recovery.resumed();
        let mut driver = Self {
            tasks: Tasks::new(state.head()),
            state,
            events: Vec::new(),
            taken: Vec::new(),
            may_have_commands: true,
            is_stopping: false,
        };
        driver.admit(if recovery.has_panicked() { Input::Panicked } else { Input::Resumed }, now);
        driver
    }

    /// The session, including any events that are not yet committed.
    pub fn state(&self) -> &State {
        &self.state
    }

    /// After the lease is released, the state can be cached for the session's next driver.
    pub fn into_state(self) -> Box<State> {
        self.state
    }

    pub fn should_read_inbox(&self) -> bool {
        self.may_have_commands && !self.is_stopping
    }

    pub fn models_described(&mut self, models: BTreeMap<String, ModelFacts>, now: Time) {
        self.admit(Input::ModelsDescribed(models), now);
    }

    /// Admits commands, given with their inbox positions. Any that it leaves are read again later.
    pub fn take_commands(
        &mut self,
        commands: impl IntoIterator<Item = (i64, Command)>,
        recovery: &mut Recovery,
        now: Time,
    ) {
        for (position, command) in commands {
            // Deciding in between lets an interrupt find the turn of the message before it.
            self.advance(recovery, now);
            let head = self.state.head();
            let turn = self.state.running_turn().unwrap_or(0);
            if recovery.is_culprit(position) {
                // Commit the rejection before a later command can panic too.
                let rejection = Some(Rejection::Internal);
                self.taken.push(Taken { position, head, turn, rejection });
                return;
            }
            recovery.suspect(position);
            let rejection = self.admit(Input::Command(command), now);
            self.taken.push(Taken { position, head, turn, rejection });
        }
    }

    /// Decides all that can be decided now, and returns everything since the last commit.
    pub fn decide(&mut self, recovery: &Recovery, now: Time) -> Batch {
        self.advance(recovery, now);
        let hands_over = self.is_stopping
            && !self.state.pending().values().any(|effect| effect.work.is_worth_finishing());
        Batch {
            events: std::mem::take(&mut self.events),
            taken: std::mem::take(&mut self.taken),
            summary: self.state.summary(),
            is_busy: self.state.is_busy(),
            hands_over,
        }
    }

    /// The last batch is stored. `has_commands` is whether the inbox still had unread commands.
    pub fn committed(&mut self, has_commands: bool, recovery: &mut Recovery) {
        // The batch after a panic starts no step, so another must follow it without waiting.
        self.may_have_commands = has_commands || recovery.has_panicked();
        *recovery = Recovery::default();
    }

    /// What makes the shell's tasks match the pending effects. Call it only after a commit.
    pub fn task_actions(&mut self, now: Time) -> Vec<TaskAction> {
        debug_assert!(self.events.is_empty(), "tasks must not start before their events commit");
        self.tasks.reconcile(self.state.pending(), now)
    }

    /// When to decide again if nothing else has happened by then.
    pub fn alarm(&self) -> Option<Time> {
        if self.is_stopping {
            return None;
        }
        self.state.wake_at().into_iter().chain(self.tasks.next_restart()).min()
    }

    /// A result that arrives after its effect was settled in some other way is ignored.
    pub fn task_ended(&mut self, id: EffectId, result: EffectResult, now: Time) {
        self.admit(Input::Result(id, result), now);
    }

    /// Aborts the running turn, which settles most effects. One that is still pending, such as a
    /// message to another session, gets a new task after a delay, and aborts no further turn.
    pub fn task_panicked(&mut self, id: EffectId, now: Time) {
        if self.tasks.panicked(id, now) {
            self.admit(Input::Panicked, now);
        }
    }

    /// A command may have been added to the inbox.
    pub fn inbox_changed(&mut self) {
        self.may_have_commands = true;
    }

    /// Begins a graceful shutdown.
    pub fn stop(&mut self) {
        self.is_stopping = true;
    }

    pub fn is_stopping(&self) -> bool {
        self.is_stopping
    }

    fn admit(&mut self, input: Input, now: Time) -> Option<Rejection> {
        match self.state.admit(input, now) {
            Ok(events) => {
                self.state.record(events, now, &mut self.events);
                None
            }
            Err(rejection) => Some(rejection),
        }
    }

    /// Records the machine's decisions until it has to wait.
    fn advance(&mut self, recovery: &Recovery, now: Time) {
        // A stopping driver still ends a turn, but starts no step. Nor does one that is recovering,
        // so that the aborted turn's end is committed before the next turn can panic too.
        let may_start_step = !self.is_stopping && !recovery.has_panicked();
        loop {
            let events = self.state.decide(now);
            if events.is_empty() || (!may_start_step && events.iter().any(starts_step)) {
                return;
            }
            // Recovering from this panic aborts one turn. Letting the batch grow would kill the process.
            assert!(self.events.len() < MAX_BATCH_EVENTS, "the machine decides without end");
            self.state.record(events, now, &mut self.events);
        }
    }
}

fn starts_step(kind: &Kind) -> bool {
    matches!(kind, Kind::TurnStarted(_) | Kind::ModelCallStarted(_) | Kind::ToolCallStarted(_))
}
