//! Sub-agents, as their parent knows them: by the letters that they take and the reports that they
//! send, as `orchestrator/src/runtime/mail.rs` carries them.

use std::collections::{BTreeMap, VecDeque};

use berth_api::v1::pending_action::Action;
use berth_api::v1::{
    ApprovalRequested, PendingAction, StopReason, ThreadReport, ToolCallDeferred, TurnResult,
};
use berth_machine::{Command, Mail, Outcome, Spawn};

use crate::flaws::Flaw;
use crate::jobs::{self, Job};
use crate::secrets;
use crate::world::World;

/// By session name.
#[derive(Default)]
pub struct Children(BTreeMap<String, Child>);

struct Child {
    thread: i32,
    label: String,
    stage: Stage,
    /// Each with its request id. They arrive in order, and at least once.
    reports: VecDeque<(String, ThreadReport)>,
}

#[derive(PartialEq)]
enum Stage {
    Working,
    /// For the answer to this call.
    Waiting(String),
    Interrupted,
    Ended,
}

impl Children {
    pub fn are_quiet(&self) -> bool {
        self.0.values().all(Child::is_quiet)
    }
}

impl Child {
    fn is_quiet(&self) -> bool {
        self.reports.is_empty() && matches!(self.stage, Stage::Waiting(_) | Stage::Ended)
    }

    fn of(spawn: &Spawn) -> Self {
        let session = spawn.session(None);
        Self {
            thread: session.parent.expect("a child has a parent").thread,
            label: session.title,
            stage: Stage::Working,
            reports: VecDeque::new(),
        }
    }

    fn report(&mut self, world: &mut World, action: Option<Action>, result: Option<TurnResult>) {
        let pending_actions =
            action.map(|action| PendingAction { action: Some(action) }).into_iter().collect();
        let report = ThreadReport { thread: self.thread, pending_actions, result };
        self.reports.push_back((world.name("report"), report));
    }

    fn read(&mut self, world: &mut World, command: &Command) {
        let call_id = match command {
            Command::Interrupt(_) if self.stage == Stage::Ended => return,
            Command::Interrupt(_) => return self.stage = Stage::Interrupted,
            Command::ResolveApproval(answer) => {
                world.audit.passed_down(self.thread, answer);
                &answer.call_id
            }
            Command::SubmitResult(result) => &result.call_id,
            other => panic!("a parent has no reason to send {other:?}"),
        };
        if self.stage == Stage::Waiting(call_id.clone()) {
            self.stage = Stage::Working;
            self.report(world, None, None);
        }
    }

    fn work(&mut self, world: &mut World) {
        let stop_reason = match self.stage {
            Stage::Working if world.risk(0.4) => return self.ask(world),
            Stage::Working if world.fails() => StopReason::ModelError,
            Stage::Working => StopReason::Completed,
            Stage::Interrupted => StopReason::Interrupted,
            Stage::Waiting(_) | Stage::Ended => return,
        };
        let result = TurnResult {
            success: stop_reason == StopReason::Completed,
            stop_reason: stop_reason.into(),
            output: jobs::output(&self.label),
            ..Default::default()
        };
        self.stage = Stage::Ended;
        self.report(world, None, Some(result));
    }

    fn ask(&mut self, world: &mut World) {
        let (call_id, job) = (world.name("call"), Job::from_cell(world));
        self.stage = Stage::Waiting(call_id.clone());
        let name = job.tool.into();
        let (arguments_json, sealed_arguments) =
            secrets::mask_and_seal(&secrets::KEY, &job.arguments());
        let action = if world.rng.bool() {
            let reason = String::new();
            Action::Approval(ApprovalRequested { call_id, name, arguments_json, reason })
        } else {
            Action::ToolCall(ToolCallDeferred {
                call_id,
                name,
                arguments_json,
                sealed_arguments,
                ..Default::default()
            })
        };
        self.report(world, Some(action), None);
    }

    fn send(&mut self, world: &mut World) {
        let Some((request_id, report)) = self.reports.front().cloned() else { return };
        if world.flaw != Some(Flaw::LosesReports) {
            world.store.enqueue(&request_id, Command::Report(Box::new(report)));
        }
        // It may crash before it logs that the report has gone.
        if !world.risk(0.2) {
            self.reports.pop_front();
        }
    }
}

/// Lets one of them go on.
pub fn step(world: &mut World) {
    let busy = world.children.0.iter().filter(|(_, child)| !child.is_quiet());
    let names: Vec<String> = busy.map(|(name, _)| name.clone()).collect();
    let Some(name) = world.rng.choice(names) else { return };
    let mut child = world.children.0.remove(&name).expect("it was just listed");
    if world.chance(0.1) {
        child.work(world);
    }
    if world.chance(0.3) {
        child.send(world);
    }
    world.children.0.insert(name, child);
}

/// A child that is said to be out of reach may still report, late.
pub fn post(world: &mut World, to: &str, mail: &Mail) -> Outcome {
    if world.fails() && world.chance(0.3) {
        return Outcome::Posted(Err("there is no such session".into()));
    }
    let child = match (world.children.0.remove(to), mail) {
        (Some(child), Mail::Spawn(_)) => {
            world.note("a child is spawned again");
            child
        }
        (None, Mail::Spawn(spawn)) => {
            let child = Child::of(spawn);
            world.audit.spawned(child.thread, &child.label);
            child
        }
        (Some(mut child), Mail::Command(command)) => {
            child.read(world, command);
            child
        }
        (None, Mail::Command(_)) => return Outcome::Posted(Err("there is no such session".into())),
    };
    world.children.0.insert(to.into(), child);
    Outcome::Posted(Ok(()))
}
