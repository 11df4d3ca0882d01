//! Sub-agents, as their parent session sees them: they receive its messages and send it reports.

use std::collections::{BTreeMap, VecDeque};

use berth_api::v1::pending_action::Action;
use berth_api::v1::{
    ApprovalRequested, InputRequested, PendingAction, StopReason, ThreadReport, ToolCallDeferred,
    TurnResult,
};
use berth_machine::features::subagents::{Message, Spawn, WorkResult};
use berth_machine::{Command, EffectResult};

use crate::flaws::Flaw;
use crate::jobs::{self, Job};
use crate::secrets;
use crate::world::World;

/// By session name.
#[derive(Default)]
pub struct Subagents(BTreeMap<String, Subagent>);

struct Subagent {
    thread: i32,
    label: String,
    stage: Stage,
    /// Each with its request id. They arrive in order, and at least once.
    reports: VecDeque<(String, ThreadReport)>,
}

#[derive(PartialEq)]
enum Stage {
    Working,
    /// Waiting for the answer to this call.
    Waiting(String),
    Interrupted,
    Ended,
}

impl Subagents {
    pub fn are_quiet(&self) -> bool {
        self.0.values().all(Subagent::is_quiet)
    }
}

impl Subagent {
    fn is_quiet(&self) -> bool {
        self.reports.is_empty() && matches!(self.stage, Stage::Waiting(_) | Stage::Ended)
    }

    fn of(spawn: &Spawn) -> Self {
        let session = spawn.session(None);
        Self {
            thread: session.parent.expect("a sub-agent has a parent").thread,
            label: session.title,
            stage: Stage::Working,
            reports: VecDeque::new(),
        }
    }

    fn report(&mut self, world: &mut World, action: Option<Action>, result: Option<TurnResult>) {
        let pending_actions =
            action.map(|action| PendingAction { action: Some(action) }).into_iter().collect();
        let wants_checkpoint = self.thread % 2 == 1;
        let report =
            ThreadReport { thread: self.thread, pending_actions, result, wants_checkpoint };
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
            Command::AnswerInput(answer) => &answer.input_id,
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
        let action = if world.chance(0.2) {
            Action::Input(InputRequested { input_id: call_id, ..crate::mcp::question(world) })
        } else if world.rng.bool() {
            let reason = String::new();
            Action::Approval(ApprovalRequested {
                call_id,
                name,
                arguments_json,
                reason,
                ..Default::default()
            })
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
        // It may crash before it logs that the report was sent.
        if !world.risk(0.2) {
            self.reports.pop_front();
        }
    }
}

/// Lets one busy sub-agent take a step.
pub fn step(world: &mut World) {
    let busy = world.subagents.0.iter().filter(|(_, subagent)| !subagent.is_quiet());
    let names: Vec<String> = busy.map(|(name, _)| name.clone()).collect();
    let Some(name) = world.rng.choice(names) else { return };
    let mut subagent = world.subagents.0.remove(&name).expect("it was just listed");
    if world.chance(0.1) {
        subagent.work(world);
    }
    if world.chance(0.3) {
        subagent.send(world);
    }
    world.subagents.0.insert(name, subagent);
}

/// A sub-agent that is reported as unreachable may still send a late report.
pub fn receive(world: &mut World, to: &str, message: &Message) -> EffectResult {
    if world.fails() && world.chance(0.3) {
        return not_found();
    }
    let subagent = match (world.subagents.0.remove(to), message) {
        (Some(subagent), Message::Spawn(_)) => {
            world.note("a sub-agent is spawned again");
            subagent
        }
        (None, Message::Spawn(spawn)) => {
            let subagent = Subagent::of(spawn);
            world.audit.spawned(subagent.thread, &subagent.label);
            subagent
        }
        (Some(mut subagent), Message::Command(command)) => {
            subagent.read(world, command);
            subagent
        }
        (None, Message::Command(_)) => return not_found(),
    };
    world.subagents.0.insert(to.into(), subagent);
    WorkResult::Sent.into()
}

fn not_found() -> EffectResult {
    WorkResult::NotSent { error: "there is no such session".into() }.into()
}
