//! `orchestrator/src/runtime/driver.rs`, cut into steps between which anything can happen.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::ControlFlow;

use berth_api::v1::event::Kind;
use berth_api::v1::pending_action::Action;
use berth_api::v1::{EvaluationVerdict, Event};
use berth_machine::{Command, EffectId, Input, Rejection, ResolveApproval, State, Time, Work};

use crate::invariants::Invariant;
use crate::jobs::NESTED;
use crate::model;
use crate::store::{Commit, Lease};
use crate::tasks::Task;
use crate::world::{Flaw, World};

/// More decisions in a row than this are taken for a loop.
const MAX_DECISIONS: u32 = 500;

pub struct Driver {
    pub lease: Lease,
    pub state: State,
    /// The head of the log when this driver took over.
    inherited: i64,
    phase: Phase,
    decide_time: Time,
    is_stopping: bool,
    events: Vec<Event>,
    /// Inbox positions, with what became of their commands.
    taken: Vec<(usize, Option<Rejection>)>,
    tasks: BTreeMap<EffectId, Task>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Deciding,
    Committing,
    Dispatching,
    Waiting,
}

pub enum Exit {
    Released,
    Fenced,
}

impl Driver {
    /// `state` is the fold of some first part of the log.
    pub fn resume(world: &mut World, mut lease: Lease, mut state: State, input: Input) -> Self {
        world.store.log[state.head() as usize..].iter().for_each(|event| state.apply(event));
        if world.flaw == Some(Flaw::RereadsInbox) {
            lease.inbox_done = lease.inbox_done.saturating_sub(1);
        }
        let mut driver = Self {
            inherited: state.head(),
            phase: Phase::Deciding,
            decide_time: world.now,
            is_stopping: false,
            events: Vec::new(),
            taken: Vec::new(),
            tasks: BTreeMap::new(),
            lease,
            state,
        };
        driver.admit(world, input);
        if world.flaw == Some(Flaw::ApprovesOnResume) {
            driver.approve_unasked(world, "");
        }
        driver
    }

    pub fn step(&mut self, world: &mut World) -> ControlFlow<Exit> {
        // Tasks go on while the driver is busy.
        if let Some(task) = world.rng.choice(self.tasks.values_mut()) {
            task.poll(world);
        }
        let phase = self.phase;
        self.phase = match phase {
            Phase::Waiting if !self.wake(world) => Phase::Waiting,
            Phase::Waiting | Phase::Deciding => {
                self.take_commands(world);
                self.decide(world);
                Phase::Committing
            }
            Phase::Committing => {
                self.commit(world)?;
                Phase::Dispatching
            }
            Phase::Dispatching => {
                self.dispatch(world);
                Phase::Waiting
            }
        };
        ControlFlow::Continue(())
    }

    /// Begins a graceful shutdown.
    pub fn stop(&mut self) {
        if self.phase == Phase::Waiting {
            (self.is_stopping, self.phase) = (true, Phase::Deciding);
        }
    }

    pub fn panic_in_task(&mut self, world: &mut World) {
        if self.phase == Phase::Waiting && !self.tasks.is_empty() {
            self.admit(world, Input::Panicked);
            self.phase = Phase::Deciding;
        }
    }

    pub fn crash(self, world: &mut World) {
        world.note(match self.phase {
            Phase::Deciding | Phase::Committing => "crash before a commit",
            Phase::Dispatching => "crash after a commit",
            Phase::Waiting if self.tasks.values().any(|task| task.outcome.is_some()) => {
                "crash before a result is logged"
            }
            Phase::Waiting => "crash after dispatch",
        });
        world.store.lapse(&self.lease);
    }

    fn wake(&mut self, world: &mut World) -> bool {
        let ended = self.tasks.iter_mut().filter(|(_, task)| task.outcome.is_some());
        if let Some((&id, task)) = world.rng.choice(ended.collect::<Vec<_>>()) {
            let Some(outcome) = task.outcome.take_if(|_| world.chance(0.8)) else { return false };
            self.admit(world, Input::Outcome(id, outcome.clone()));
            if world.risk(0.05) {
                let again = self.state.admit(Input::Outcome(id, outcome));
                world.audit.require(Invariant::OneResultPerCall, again.is_err(), || {
                    format!("{id:?} can be settled twice")
                });
            }
            return true;
        }
        let has_commands = world.store.inbox.len() > self.lease.inbox_done;
        !self.is_stopping
            && (has_commands || self.state.wake_at().is_some_and(|time| time <= world.now))
    }

    fn admit(&mut self, world: &World, input: Input) -> Option<Rejection> {
        let events = self.state.admit(input);
        events.map(|events| self.state.record(events, world.now, &mut self.events)).err()
    }

    fn take_commands(&mut self, world: &mut World) {
        while !self.is_stopping
            && let Some((_, command)) = world.store.inbox.get(self.lease.inbox_done).cloned()
            // The doorbell may be late.
            && !world.risk(0.1)
        {
            self.decide(world);
            let rejection = self.admit(world, Input::Command(command));
            self.taken.push((self.lease.inbox_done, rejection));
            self.lease.inbox_done += 1;
        }
    }

    fn decide(&mut self, world: &mut World) {
        if world.flaw == Some(Flaw::ApprovesForCells) {
            self.approve_unasked(world, NESTED);
        }
        self.decide_time = world.now;
        if let Some(flaw @ (Flaw::KeepsNoRequest | Flaw::PassesAnyWork)) = world.flaw {
            self.decide_wrongly(world.now, flaw);
        }
        let (is_stopping, decisions) = (self.is_stopping, Cell::new(0));
        self.state.run(world.now, &mut self.events, |kind| {
            let starts_step = matches!(
                kind,
                Kind::TurnStarted(_) | Kind::ModelCallStarted(_) | Kind::ToolCallStarted(_)
            );
            decisions.set(decisions.get() + 1);
            decisions.get() < MAX_DECISIONS && !(is_stopping && starts_step)
        });
        world.audit.require(Invariant::SessionSettles, decisions.get() < MAX_DECISIONS, || {
            format!("the machine decides without end: {:?}", self.events.last())
        });
    }

    fn commit(&mut self, world: &mut World) -> ControlFlow<Exit> {
        if !world.store.is_held_by(&self.lease) && world.flaw != Some(Flaw::NoFence) {
            world.note("a stale owner is fenced");
            return ControlFlow::Break(Exit::Fenced);
        }
        let hands_over = self.is_stopping
            && !self.state.pending().values().any(|effect| effect.work.is_worth_finishing());
        let commit = Commit {
            events: std::mem::take(&mut self.events),
            summary: self.state.summary(),
            is_busy: self.state.is_busy(),
            hands_over,
        };
        let logged = world.store.log.len();
        let is_released = world.store.commit(&self.lease, commit);

        let World { audit, store, sandboxes, .. } = world;
        audit.committed(&store.log[logged..], &self.state, sandboxes);
        for (position, rejection) in self.taken.drain(..) {
            audit.taken(position, &store.inbox[position].1, rejection);
        }
        if hands_over {
            world.note("a driver hands over");
        } else if !self.is_stopping {
            world.audit.waits(&self.state, self.decide_time);
        }
        if is_released { ControlFlow::Break(Exit::Released) } else { ControlFlow::Continue(()) }
    }

    fn dispatch(&mut self, world: &mut World) {
        let pending = self.state.pending();
        self.tasks.retain(|id, _| pending.contains_key(id));
        for (id, effect) in pending {
            let is_first = id.0 > self.inherited;
            if !is_first && world.flaw == Some(Flaw::IgnoresInherited) {
                continue;
            }
            let task = self.tasks.entry(id).or_insert_with(|| {
                if world.store.is_held_by(&self.lease) {
                    world.audit.dispatched(&effect.work, &self.state);
                }
                if !is_first && matches!(effect.work, Work::AskAside(_)) {
                    world.note("a side call is sent again");
                }
                let is_request = effect.work == Work::CallModel;
                let tokens = if is_request { model::count(&self.state.prompt()) } else { 0 };
                Task::new(effect.work, self.lease.epoch, is_first, tokens)
            });
            task.attempt.is_cancelled |= effect.cancelled;
        }
    }

    /// The flaws of a machine that decides otherwise than it should.
    fn decide_wrongly(&mut self, now: Time, flaw: Flaw) {
        let mut events = self.state.decide(now);
        match (events.first_mut(), flaw) {
            (Some(Kind::ContextCompacted(compacted)), Flaw::KeepsNoRequest) => {
                compacted.kept_sequences.clear()
            }
            (Some(Kind::EvaluationFinished(evaluation)), Flaw::PassesAnyWork) => {
                evaluation.set_verdict(EvaluationVerdict::Satisfied)
            }
            _ => return,
        }
        self.state.record(events, now, &mut self.events);
    }

    /// The flaw of approving calls whose arguments hold `text`, in the client's stead.
    fn approve_unasked(&mut self, world: &World, text: &str) {
        for pending in self.state.summary().pending_actions {
            if let Some(Action::Approval(asked)) = pending.action
                && asked.arguments_json.contains(text)
            {
                let answer =
                    ResolveApproval { call_id: asked.call_id, approve: true, ..Default::default() };
                self.admit(world, Input::Command(Command::ResolveApproval(answer)));
            }
        }
    }
}
