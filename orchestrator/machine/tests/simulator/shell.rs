//! The simulator's shell around the real [`Driver`]. It makes the same calls as the server's shell,
//! but in separate steps, so that the schedule can crash, freeze or panic it between any two.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use berth_machine::driver::{Batch, Driver, Recovery, TaskAction};
use berth_machine::{EffectId, State, Time};

use crate::agent;
use crate::flaws::{self, Flaw};
use crate::invariants::Invariant;
use crate::store::Lease;
use crate::tasks::Task;
use crate::world::{World, blank_state};

pub struct Shell {
    pub lease: Lease,
    driver: Driver,
    recovery: Recovery,
    phase: Phase,
    tasks: BTreeMap<EffectId, Task>,
    /// The length of the inbox when it was last read. A longer inbox is a notification.
    seen_commands: usize,
    /// The turn that a panic interrupted, which the next commit must stop.
    panicked_turn: Option<i32>,
    /// The effects whose tasks have panicked. Only the first panic of each stops a turn.
    panicked_tasks: BTreeSet<EffectId>,
}

/// What the shell does in its next step.
enum Phase {
    Decide,
    /// With the time at which the batch was decided.
    Commit(Box<Batch>, Time),
    Dispatch,
    Wait,
    /// The driver is unusable, after a panic or a failed commit.
    Reload,
}

pub enum Exit {
    Released,
    /// The shell leaves without a state that could be cached.
    Gone,
}

/// The payload of an injected panic.
struct Injected;

impl Shell {
    /// `state` has replayed some prefix of the log.
    pub fn new(world: &mut World, lease: Lease, state: State) -> Self {
        Self::resume(world, lease, state, Recovery::default())
    }

    fn resume(
        world: &mut World,
        mut lease: Lease,
        mut state: State,
        mut recovery: Recovery,
    ) -> Self {
        world.store.log[state.head() as usize..].iter().for_each(|event| state.apply(event));
        flaws::on_resume(world, &mut lease);
        let panicked_turn = if recovery.has_panicked() { state.running_turn() } else { None };
        Self {
            driver: Driver::resume(Box::new(state), &mut recovery, world.now),
            phase: Phase::Decide,
            tasks: BTreeMap::new(),
            seen_commands: 0,
            panicked_turn,
            panicked_tasks: BTreeSet::new(),
            recovery,
            lease,
        }
    }

    pub fn into_state(self) -> State {
        *self.driver.into_state()
    }

    pub fn step(&mut self, world: &mut World) -> ControlFlow<Exit> {
        // Tasks keep running while the driver is busy.
        if let Some(task) = world.rng.choice(self.tasks.values_mut()) {
            task.poll(world);
        }
        self.phase = match std::mem::replace(&mut self.phase, Phase::Wait) {
            Phase::Wait if !self.wake(world) => Phase::Wait,
            Phase::Wait | Phase::Decide => self.decide(world),
            Phase::Commit(batch, decide_time) => self.commit(world, *batch, decide_time)?,
            Phase::Dispatch => self.dispatch(world),
            Phase::Reload => self.reload(world)?,
        };
        ControlFlow::Continue(())
    }

    /// Begins a graceful shutdown.
    pub fn stop(&mut self) {
        if matches!(self.phase, Phase::Wait) {
            self.driver.stop();
            self.phase = Phase::Decide;
        }
    }

    /// Kills one running task, which so never returns a result.
    pub fn panic_in_task(&mut self, world: &mut World) {
        if !matches!(self.phase, Phase::Wait) {
            return;
        }
        let running: Vec<_> = self.tasks.iter().filter(|(_, task)| task.is_running()).collect();
        let Some((&id, _)) = world.rng.choice(running) else { return };
        world.note("a task panics");
        self.tasks.remove(&id);
        if self.panicked_tasks.insert(id) {
            self.panicked_turn = self.driver.state().running_turn();
        }
        self.driver.task_panicked(id, world.now);
        self.phase = Phase::Decide;
    }

    /// A panic that no command caused. Those that commands cause are injected in `take_commands`.
    pub fn panic_in_driver(&mut self, world: &mut World) {
        let has_taken = matches!(&self.phase, Phase::Commit(batch, _) if !batch.taken.is_empty());
        if !has_taken && !matches!(self.phase, Phase::Reload) {
            world.note("a driver panics");
            self.recovery.panicked();
            self.phase = self.drop_driver();
        }
    }

    pub fn crash(self, world: &mut World) {
        world.note(match self.phase {
            Phase::Decide | Phase::Commit(..) => "crash before a commit",
            Phase::Dispatch => "crash after a commit",
            Phase::Wait if self.tasks.values().any(|task| task.result.is_some()) => {
                "crash before a result is logged"
            }
            Phase::Wait => "crash after dispatch",
            Phase::Reload => "crash before a reload",
        });
        world.store.expire(&self.lease);
    }

    /// Returns whether anything that the driver waits for has happened.
    fn wake(&mut self, world: &mut World) -> bool {
        let ended: Vec<_> = self.tasks.iter_mut().filter(|(_, it)| it.result.is_some()).collect();
        if let Some((&id, task)) = world.rng.choice(ended) {
            let Some(result) = task.result.take_if(|_| world.chance(0.8)) else { return false };
            self.driver.task_ended(id, result.clone(), world.now);
            if world.risk(0.05) {
                let head = self.driver.state().head();
                self.driver.task_ended(id, result, world.now);
                let is_ignored = self.driver.state().head() == head;
                world.audit.require(Invariant::OneResultPerCall, is_ignored, || {
                    format!("{id:?} can be settled twice")
                });
            }
            return true;
        }
        // The notification of a new command may be late.
        if world.store.inbox.len() > self.seen_commands && !world.risk(0.3) {
            self.driver.inbox_changed();
        }
        self.driver.should_read_inbox() || self.driver.alarm().is_some_and(|time| time <= world.now)
    }

    fn decide(&mut self, world: &mut World) -> Phase {
        flaws::before_deciding(world);
        if self.driver.should_read_inbox()
            && let Err(panic) = catch_unwind(AssertUnwindSafe(|| self.take_commands(world)))
        {
            if !panic.is::<Injected>() {
                resume_unwind(panic);
            }
            world.note("a command causes a panic");
            self.recovery.panicked();
            return self.drop_driver();
        }
        Phase::Commit(Box::new(self.driver.decide(&self.recovery, world.now)), world.now)
    }

    /// Every time that the driver admits a poisoned command, it panics on asking for the next.
    fn take_commands(&mut self, world: &World) {
        self.seen_commands = world.store.inbox.len();
        let commands = world.store.unread(&self.lease).map(|(_, entry)| &entry.command);
        let names = self.driver.state().models_to_describe(commands);
        self.driver.models_described(agent::facts(names, self.seen_commands), world.now);
        let mut unread = world.store.unread(&self.lease);
        let mut was_poisoned = false;
        let commands = std::iter::from_fn(|| {
            if was_poisoned {
                resume_unwind(Box::new(Injected));
            }
            let (position, entry) = unread.next()?;
            was_poisoned = entry.is_poisoned;
            Some((position, entry.command.clone()))
        });
        self.driver.take_commands(commands, &mut self.recovery, world.now);
    }

    fn commit(
        &mut self,
        world: &mut World,
        mut batch: Batch,
        decide_time: Time,
    ) -> ControlFlow<Exit, Phase> {
        if !world.store.is_held_by(&self.lease) && world.flaw != Some(Flaw::NoFence) {
            world.note("a stale owner is fenced");
            return ControlFlow::Continue(self.drop_driver());
        }
        if world.fails() && world.chance(0.05) {
            world.note("a commit fails");
            return ControlFlow::Continue(self.drop_driver());
        }
        let is_tampered = flaws::tamper(world, &mut batch);
        let logged = world.store.log.len();
        let committed = world.store.commit(&mut self.lease, &batch);

        let World { audit, store, sandboxes, reached, .. } = world;
        audit.committed(&store.log[logged..], sandboxes);
        for taken in &batch.taken {
            let entry = store.entry(taken.position);
            audit.taken(taken, entry);
            if taken.rejection.is_none() {
                reached.add_command(&entry.command);
            }
        }
        if is_tampered {
            return ControlFlow::Continue(self.drop_driver());
        }
        self.audit_batch(world, &batch, decide_time);
        if world.fails() && world.chance(0.05) {
            world.note("a commit's acknowledgement is lost");
            return ControlFlow::Continue(self.drop_driver());
        }

        self.driver.committed(committed.has_commands, &mut self.recovery);
        if committed.is_released {
            return ControlFlow::Break(Exit::Released);
        }
        ControlFlow::Continue(Phase::Dispatch)
    }

    fn audit_batch(&mut self, world: &mut World, batch: &Batch, decide_time: Time) {
        let state = self.driver.state();
        world.audit.compare_state(state);
        if let Some(turn) = self.panicked_turn.take() {
            world.audit.recovered(turn);
        }
        if self.driver.is_stopping() || self.recovery.has_panicked() {
            world.audit.held_back(&batch.events);
        } else {
            world.audit.waits(state, decide_time);
        }
        if batch.hands_over {
            world.note("a driver hands over");
            world.audit.handed_over();
        }
    }

    fn dispatch(&mut self, world: &mut World) -> Phase {
        for action in self.driver.task_actions(world.now) {
            match action {
                TaskAction::Start(task)
                    if !task.is_first && world.flaw == Some(Flaw::IgnoresInherited) => {}
                TaskAction::Start(task) => {
                    let state = self.driver.state();
                    if world.store.is_held_by(&self.lease) {
                        world.audit.dispatched(&task.work, state);
                    }
                    self.tasks.insert(task.id, Task::start(world, task, self.lease.epoch, state));
                }
                TaskAction::Cancel(id) => {
                    if let Some(task) = self.tasks.get_mut(&id) {
                        task.cancel();
                    }
                }
                TaskAction::Abort(id) => drop(self.tasks.remove(&id)),
            }
        }
        self.audit_tasks(world);
        Phase::Wait
    }

    fn audit_tasks(&self, world: &mut World) {
        let mut pending = self.driver.state().pending();
        for (id, task) in &self.tasks {
            let effect = pending.remove(id);
            let matches = effect.as_ref().is_some_and(|it| task.is_cancelled() || !it.cancelled);
            world.audit.require(Invariant::TasksMatchEffects, matches, || {
                format!("the task {id:?} runs on, although its effect is {effect:?}")
            });
        }
        let may_restart = self.driver.alarm().is_some() || self.driver.is_stopping();
        if !self.panicked_tasks.is_empty() && !may_restart {
            world.audit.require(Invariant::PanicsAreContained, pending.is_empty(), || {
                format!("after a panic, nothing will start a task for {pending:?}")
            });
        }
    }

    fn drop_driver(&mut self) -> Phase {
        self.tasks.clear();
        Phase::Reload
    }

    fn reload(&mut self, world: &mut World) -> ControlFlow<Exit, Phase> {
        // A replica may claim a session that it holds already, and one that stops gives it up.
        world.store.expire(&self.lease);
        if self.driver.is_stopping() {
            return ControlFlow::Break(Exit::Gone);
        }
        let Some(lease) = world.store.claim() else { return ControlFlow::Break(Exit::Gone) };
        let recovery = std::mem::take(&mut self.recovery);
        *self = Self::resume(world, lease, blank_state(), recovery);
        ControlFlow::Continue(Phase::Decide)
    }
}
