//! Sub-agents, from the parent's side. Each is an ordinary session, and lives within one turn.
//!
//! Parent and child speak through each other's inboxes, so a parent that only waits holds no task,
//! lease or pool slot. A child's pending actions surface here under ids prefixed with its number,
//! and their answers travel down the same way.

pub mod child;
pub mod mail;
mod spawn;

use std::collections::{BTreeMap, BTreeSet};

use berth_api::v1::event::Kind;
use berth_api::v1::pending_action::Action;
use berth_api::v1::{
    PendingAction, ThreadAnswered, ThreadEnded, ThreadReport, ThreadStarted, ThreadStopping,
    ThreadWaiting, TurnResult,
};

pub use self::spawn::{Prepared, Spawn, prepare};
use crate::seams::{Ruling, notice};
use crate::turn::Turn;
use crate::{Events, State, ToolOutput, usage};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Threads(BTreeMap<i32, Thread>);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Thread {
    pub started: ThreadStarted,
    pub is_stopping: bool,
    pub result: Option<TurnResult>,
    actions: Vec<PendingAction>,
    /// A report that was already on its way may still list these.
    answered: BTreeSet<(String, bool)>,
}

impl Threads {
    pub fn apply(&mut self, kind: &Kind) {
        let mut change =
            |number: i32, change: &dyn Fn(&mut Thread)| change(self.0.entry(number).or_default());
        match kind {
            Kind::ThreadStarted(started) => {
                change(started.thread, &|thread| thread.started = started.clone())
            }
            Kind::ThreadWaiting(waiting) => {
                change(waiting.thread, &|thread| thread.actions = waiting.pending_actions.clone())
            }
            Kind::ThreadAnswered(answer) => change(answer.thread, &|thread| {
                let answered = (answer.call_id.clone(), answer.is_approval);
                thread.actions.retain(|action| key(action) != answered);
                thread.answered.insert(answered);
            }),
            Kind::ThreadStopping(stopping) => {
                change(stopping.thread, &|thread| thread.is_stopping = true)
            }
            Kind::ThreadEnded(ended) => change(ended.thread, &|thread| {
                thread.result = Some(ended.result.clone().unwrap_or_default())
            }),
            _ => {}
        }
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn get(&self, number: i32) -> Option<&Thread> {
        self.0.get(&number)
    }

    pub fn of_call(&self, call_id: &str) -> Option<&Thread> {
        self.0.values().find(|thread| thread.started.call_id == call_id)
    }

    pub fn running(&self) -> impl Iterator<Item = &Thread> {
        self.0.values().filter(|thread| thread.result.is_none())
    }

    pub fn share_sandbox(&self) -> bool {
        self.running().any(|thread| thread.started.shares_workspace)
    }

    /// Whether one of them needs nothing from a client to go on.
    pub fn are_working(&self) -> bool {
        self.running().any(|thread| thread.pending_actions().is_empty())
    }

    pub fn pending_actions(&self) -> impl Iterator<Item = &PendingAction> {
        self.running().flat_map(Thread::pending_actions)
    }

    /// Interrupts those that are still running.
    pub fn stop(&self) -> Option<Events> {
        self.running().find_map(Thread::stop).map(|stop| vec![stop])
    }
}

impl Thread {
    pub fn stop(&self) -> Option<Kind> {
        (self.result.is_none() && !self.is_stopping)
            .then_some(Kind::ThreadStopping(ThreadStopping { thread: self.started.thread }))
    }

    fn pending_actions(&self) -> &[PendingAction] {
        if self.is_stopping { &[] } else { &self.actions }
    }

    /// How it stands, for the model.
    pub fn describe(&self) -> ToolOutput {
        let number = self.started.thread;
        let Some(result) = &self.result else {
            return ToolOutput::ok(format!(
                "[Agent {number} is running. Call check_agent with the handle {number} for its answer.]"
            ));
        };
        let message = Some(result.output.trim())
            .filter(|text| !text.is_empty())
            .unwrap_or("[It gave no final message.]");
        let ending =
            if result.success { "completed".into() } else { format!("failed ({})", result.error) };
        let seconds = crate::time::span(result.execution_time).unwrap_or_default().as_secs_f64();
        let tokens = usage::tokens(result.usage.unwrap_or_default());
        let place = if self.started.shares_workspace {
            String::new()
        } else {
            format!(" Its files are in the session {}.", self.started.session_id)
        };
        let text = format!(
            "{message}\n\n[Agent {number} {ending}: {} steps, {tokens} tokens, {seconds:.1} s.{place}]",
            result.steps
        );
        ToolOutput { is_error: !result.success, ..ToolOutput::ok(text) }
    }

    fn ended(&self, result: TurnResult) -> Kind {
        let ThreadStarted { thread, session_id, .. } = self.started.clone();
        Kind::ThreadEnded(ThreadEnded { thread, session_id, result: Some(result) })
    }
}

fn running(state: &State) -> impl Iterator<Item = &Thread> {
    state.turn.iter().flat_map(|turn| turn.threads.running())
}

/// Takes in a child's news. A report from one that has ended is dropped.
pub fn reported(state: &State, report: ThreadReport) -> Events {
    let ThreadReport { thread: number, mut pending_actions, result } = report;
    let Some(thread) = running(state).find(|thread| thread.started.thread == number) else {
        return Vec::new();
    };
    if let Some(result) = result {
        return vec![thread.ended(result)];
    }
    for action in pending_actions.iter_mut().filter_map(|pending| pending.action.as_mut()) {
        let call_id = match action {
            Action::ToolCall(call) => &mut call.call_id,
            Action::Approval(call) => &mut call.call_id,
        };
        call_id.insert_str(0, &format!("t{number}-"));
    }
    pending_actions.retain(|action| !thread.answered.contains(&key(action)));
    let is_news = pending_actions != thread.actions;
    Vec::from_iter(
        is_news.then_some(Kind::ThreadWaiting(ThreadWaiting { thread: number, pending_actions })),
    )
}

/// Passes a client's answer down, if it is for a call that surfaced here.
pub fn answer(
    state: &State,
    call_id: &str,
    is_approval: bool,
    ok: bool,
    text: &str,
) -> Option<Events> {
    let wanted = (call_id.to_owned(), is_approval);
    let asker = running(state)
        .find(|thread| thread.pending_actions().iter().any(|action| key(action) == wanted))?;
    let (thread, call_id, text) = (asker.started.thread, wanted.0, text.into());
    Some(vec![Kind::ThreadAnswered(ThreadAnswered { thread, call_id, is_approval, ok, text })])
}

/// Warns, once, a model that answers while background agents are at work.
pub fn remind(_: &State, turn: &Turn) -> Ruling {
    match words(turn).filter(|_| turn.notices("threads") == 0) {
        Some(text) => Ruling::Emit(vec![notice(
            "threads",
            format!("{text} They are stopped if you answer again first."),
        )]),
        None => turn.threads.stop().map_or_else(
            || if turn.threads.running().next().is_some() { Ruling::WAIT } else { Ruling::Pass },
            Ruling::Emit,
        ),
    }
}

pub fn carried(state: &State) -> Vec<String> {
    state.turn.iter().filter_map(words).collect()
}

fn words(turn: &Turn) -> Option<String> {
    let handles: Vec<i32> = turn.threads.running().map(|thread| thread.started.thread).collect();
    (!handles.is_empty()).then(|| {
        format!("The agents {handles:?} are still running; call check_agent to wait for them.")
    })
}

/// A pending action's call, and whether it is an approval: one call can be both in turn.
fn key(pending: &PendingAction) -> (String, bool) {
    match &pending.action {
        Some(Action::Approval(call)) => (call.call_id.clone(), true),
        Some(Action::ToolCall(call)) => (call.call_id.clone(), false),
        None => Default::default(),
    }
}
