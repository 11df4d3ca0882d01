//! The writers to the inbox: clients, and the sweeper. They see only what is committed.

use berth_api::v1::content_block::Block;
use berth_api::v1::pending_action::Action;
use berth_api::v1::{
    CheckpointPurpose, CheckpointRequested, CompactionRequested, ContextSet, Delivery, Goal,
    GoalBudget, GoalState, MessageReceived, ModelChanged, ResourceChanged, RewindScope,
    SessionResource, SessionState, StopReason, session_resource,
};
use berth_machine::history::{Search, Target};
use berth_machine::{
    Archive, CancelCall, ChangeGoal, ChangeWorkspace, Command, HoldWorkspace, IdleSince, Interrupt,
    Move, OpenWorkspace, ReleaseWorkspace, ResolveApproval, SandboxStatus, SendMessage,
    SubmitResult, Withdraw, block,
};

use crate::flaws::Flaw;
use crate::store::Entry;
use crate::world::{World, pick};
use crate::{agent, jobs, mcp, options, parent, updates};

/// Acts as a well-behaved user: sends a message to an idle session, and answers a waiting one.
pub fn use_session(world: &mut World) {
    if let Some(pending) = world.rng.choice(&world.store.summary.pending_actions) {
        // Answers are slow, so that there is time for faults while the session waits.
        if let Some(action) = pending.action.clone().filter(|_| world.chance(0.2)) {
            answer(world, action);
        }
    } else if world.store.summary.state() == SessionState::Idle
        && !world.store.has_work()
        && world.risk(0.3)
    {
        match world.rng.u32(0..20) {
            0..3 if world.store.summary.turns > 0 => rewind(world),
            3..6 => adjust(world),
            6..14 if world.store.summary.last_stop_reason() == StopReason::BudgetReached => {
                let update = updates::random(world);
                enqueue(world, update)
            }
            _ => send(world, Delivery::NextTurn),
        }
    }
}

/// Sends any command, whatever state the session is in.
pub fn interfere(world: &mut World) {
    let sandbox = world.store.summary.sandbox.clone().unwrap_or_default();
    let idle = IdleSince { micros: world.now.0, ..Default::default() };
    let command = match world.rng.u32(0..34) {
        0..3 => return send(world, Delivery::NextTurn),
        3..7 => return send(world, Delivery::Steer),
        7..9 => return repeat(world),
        9..11 => {
            let request_id = world.audit.latest_message().unwrap_or_default().into();
            Command::Withdraw(Withdraw { request_id, ..Default::default() })
        }
        11..13 => Command::Interrupt(Interrupt { turn: turn(world), ..Default::default() }),
        13..16 => {
            let call_id = world.rng.choice(world.audit.open_calls()).cloned().unwrap_or_default();
            Command::CancelCall(CancelCall { call_id, ..Default::default() })
        }
        16..19 => Command::Park(idle),
        19..21 => Command::Move(Move { node: sandbox.node, ..Default::default() }),
        21 => Command::OpenWorkspace(OpenWorkspace { hold: Some(hold(world)) }),
        31 => Command::HoldWorkspace(hold(world)),
        32 => Command::ReleaseWorkspace(ReleaseWorkspace { hold_id: hold(world).hold_id }),
        33 => {
            let purposes = [CheckpointPurpose::Unspecified, CheckpointPurpose::Release];
            Command::Save(CheckpointRequested { purpose: pick(&mut world.rng, purposes).into() })
        }
        22 if world.chance(0.3) => Command::ChangeWorkspace(ChangeWorkspace {
            sandbox_id: sandbox.sandbox_id,
            interim: true,
            ..Default::default()
        }),
        22 => Command::ChangeWorkspace(ChangeWorkspace {
            interim: false,
            sandbox_id: sandbox.sandbox_id,
            hold_id: hold(world).hold_id,
            uploaded_files: Vec::from_iter(world.chance(0.5).then(|| {
                berth_api::v1::UploadedFile { path: "/workspace/test".into(), ..Default::default() }
            })),
        }),
        23..29 => return adjust(world),
        29 => return rewind(world),
        _ => pick(&mut world.rng, [Command::Archive(Archive::default()), Command::Expire(idle)]),
    };
    enqueue(world, command);
}

/// There are few ids, so that holds are renewed and released as well as left to expire.
fn hold(world: &mut World) -> HoldWorkspace {
    HoldWorkspace {
        is_long: false,
        hold_id: pick(&mut world.rng, ["copy", "exec"]).into(),
        writes: world.rng.bool(),
    }
}

/// Changes what the model is sent, or which model that is.
fn adjust(world: &mut World) {
    let command = match world.rng.u32(0..12) {
        8..10 => change_file(world),
        10.. => updates::random(world),
        0..3 => Command::Compact(CompactionRequested::default()),
        3..5 => Command::SetContext(ContextSet {
            name: pick(&mut world.rng, ["page", "file"]).into(),
            text: if world.chance(0.7) { world.name("context") } else { String::new() },
        }),
        5 => {
            let model = Some(agent::other_model(&mut world.rng));
            Command::SetModel(Box::new(ModelChanged { model, ..Default::default() }))
        }
        _ => Command::ChangeGoal(ChangeGoal { goal: goal(world) }),
    };
    enqueue(world, command);
}

/// There are few paths, so that files are removed and replaced as well as added.
fn change_file(world: &mut World) -> Command {
    let given = world.rng.choice(&world.store.summary.resources).cloned();
    let removed = given.is_some() && world.chance(0.4);
    let resource = if removed {
        given
    } else {
        Some(SessionResource {
            resource_id: world.name("resource"),
            path: pick(&mut world.rng, ["/a", "/b", "/b/c"]).into(),
            kind: Some(session_resource::Kind::File(Default::default())),
            ..Default::default()
        })
    };
    Command::ChangeResource(Box::new(ResourceChanged { resource, removed }))
}

fn goal(world: &mut World) -> Option<Goal> {
    let budget = GoalBudget {
        max_continuations: Some(world.rng.i32(0..4)),
        max_total_tokens: world.chance(0.2).then(|| world.rng.i64(1..20_000)),
    };
    let (objective, state) = match world.rng.u32(0..8) {
        0 => return None,
        1 => (String::new(), GoalState::Paused),
        2 => (String::new(), GoalState::Active),
        _ => (world.name("objective"), GoalState::Active),
    };
    Some(Goal { objective, state: state.into(), budget: Some(budget), ..Default::default() })
}

/// Builds the command as the server does. The session may move on before it takes the command.
fn rewind(world: &mut World) {
    let scopes = [RewindScope::Both, RewindScope::Conversation, RewindScope::Files];
    let scope = pick(&mut world.rng, scopes);
    let mut search = Search::new(Target::Turn(world.rng.i32(0..=world.store.summary.turns)));
    world.store.log.iter().for_each(|event| search.apply(event));
    if !search.is_settling()
        && let Some(moment) = search.moment()
        && (moment.has_files() || scope == RewindScope::Conversation)
    {
        let mut rewound = moment.rewind(scope);
        if world.flaw == Some(Flaw::RewindsTooFar) {
            rewound.messages.pop();
        }
        enqueue(world, Command::Rewind(Box::new(rewound)));
    }
}

fn send(world: &mut World, delivery: Delivery) {
    let is_task = world.is_subagent && delivery == Delivery::NextTurn;
    let request_id = if is_task { parent::TASK.into() } else { world.name("message") };
    let text = format!("{request_id} {}{}", jobs::word(world), world.padding());
    let may_have_options = delivery == Delivery::NextTurn && !is_task;
    let message = MessageReceived {
        request_id: request_id.clone(),
        content: vec![block(Block::Text(text))],
        delivery: delivery.into(),
        model: world.chance(0.1).then(|| agent::other_model(&mut world.rng)),
        options: if may_have_options { options::random(&mut world.rng) } else { None },
        ..Default::default()
    };
    let send = SendMessage {
        message: Box::new(message),
        turn: turn(world),
        default_model: "simulated/usual".into(),
        sandbox_status: sandbox_status(world).map(Box::new),
        ..Default::default()
    };
    if submit(world, &request_id, Command::Send(send)) {
        world.audit.acknowledged(request_id, delivery);
    }
}

/// Several clients may answer one action, and differently.
fn answer(world: &mut World, action: Action) {
    let command = match action {
        Action::Approval(asked) => {
            let approve = world.chance(0.75);
            world.audit.answered(&asked, approve);
            let call_id = asked.call_id;
            Command::ResolveApproval(ResolveApproval { call_id, approve, ..Default::default() })
        }
        Action::Input(question) => mcp::answer(world, &question),
        Action::ToolCall(call) => Command::SubmitResult(SubmitResult {
            text: jobs::output(&jobs::label(&call.arguments_json).unwrap_or_default()),
            call_id: call.call_id,
            is_error: world.risk(0.2),
            ..Default::default()
        }),
    };
    enqueue(world, command);
}

/// Sends an earlier command again: as a retry or, if its order does not matter, under a new id.
fn repeat(world: &mut World) {
    let Some(Entry { request_id, command, .. }) = world.rng.choice(&world.store.inbox).cloned()
    else {
        return;
    };
    world.note("a request is repeated");
    let is_ordered = match &command {
        Command::Report(report) => report.result.is_none(),
        other => matches!(other, Command::Send(_)),
    };
    if is_ordered || world.rng.bool() {
        world.store.enqueue(&request_id, command);
    } else {
        enqueue(world, command);
    }
}

fn sandbox_status(world: &mut World) -> Option<SandboxStatus> {
    let summary = &world.store.summary;
    let placed = summary.sandbox.as_ref().filter(|_| summary.state() == SessionState::Idle)?;
    let boot_id = world.sandboxes.find(&placed.sandbox_id).ok()?.boot_id.clone();
    Some(SandboxStatus {
        boot_id: boot_id.unwrap_or_default(),
        last_sequence: summary.last_sequence,
    })
}

/// Either 0, for whichever turn is running, or the latest turn that the client has seen.
fn turn(world: &mut World) -> i32 {
    pick(&mut world.rng, [0, world.store.summary.turns])
}

fn enqueue(world: &mut World, command: Command) {
    let request_id = world.name("request");
    submit(world, &request_id, command);
}

/// Returns whether the command was stored.
fn submit(world: &mut World, request_id: &str, command: Command) -> bool {
    // The audit takes a client's first answer to an approval as final, so none is poisoned.
    let is_poisoned = !matches!(command, Command::ResolveApproval(_)) && world.risk(0.01);
    let Some(entry) = world.store.enqueue(request_id, command) else { return false };
    entry.is_poisoned = is_poisoned;
    true
}
