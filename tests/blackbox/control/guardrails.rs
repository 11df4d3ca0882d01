//! Tests guardrails on every path by which text enters or leaves a session.

use berth_api::v1::event::Kind;
use berth_api::v1::memory_service_client::MemoryServiceClient;
use berth_api::v1::*;
use berth_shared::status;
use berth_tests::model::{Barrier, Reply, Request};
use serde_json::json;
use tonic::{Code, Status};

use super::{HookServer, agent, rule, submit, visible, waiting, with_rules};
use crate::long_work::scripted;
use crate::sessions::{Chat, Stack, obey};

const CARD: &str = "4111-1234";
const BANNED: &str = "Swordfish";

/// The first guardrail's replacement matches its own pattern, so a test would notice if it were
/// applied twice.
fn guardrails() -> Vec<Guardrail> {
    let rewrite = Guardrail {
        pattern: r"4111-\d{4}|card".into(),
        replacement: Some("[card]".into()),
        ..Default::default()
    };
    let block =
        Guardrail { pattern: r"(?i)swordf\w+".into(), replacement: None, reason: "no fish".into() };
    vec![rewrite, block]
}

#[track_caller]
fn assert_blocked<T: std::fmt::Debug>(result: Result<T, Status>, words: &str) {
    let refusal = result.unwrap_err();
    assert_eq!(refusal.code(), Code::InvalidArgument, "{refusal}");
    assert_eq!(status::reason(&refusal).unwrap(), "POLICY_VIOLATION");
    assert!(refusal.message().contains(words), "{refusal}");
}

#[track_caller]
fn assert_clean(text: &str) {
    for word in [CARD, BANNED, "[[card]]"] {
        assert!(!text.contains(word), "{word} is in {text}");
    }
}

/// Asserts that the text is in no request to the model and nowhere in the database's files.
fn assert_never_sent_or_stored(stack: &Stack) {
    for request in stack.model.requests() {
        assert_clean(&request.json.to_string());
    }
    for file in std::fs::read_dir(stack.berth.data_dir()).unwrap() {
        let stored = std::fs::read(file.unwrap().path()).unwrap_or_default();
        let stored = String::from_utf8_lossy(&stored);
        assert!(!stored.contains(CARD) && !stored.contains(BANNED));
    }
}

fn model_was_told(stack: &Stack, words: &str) -> bool {
    stack.model.requests().iter().any(|request| request.json.to_string().contains(words))
}

async fn refuse(chat: &Chat, call_id: &str, reason: &str) -> Result<(), Status> {
    let request = ResolveApprovalRequest {
        session_id: chat.id.clone(),
        call_id: call_id.into(),
        reason: reason.into(),
        request_id: "same".into(),
        ..Default::default()
    };
    chat.client().resolve_approval(request).await.map(drop)
}

async fn run(chat: &Chat, options: TurnOptions) -> Result<RunTaskResponse, Status> {
    let request =
        RunTaskRequest { task: "Go".into(), options: Some(options), ..Default::default() };
    chat.run_with(request).await
}

fn graded(rubric: &str) -> TurnOptions {
    let criteria =
        OutcomeCriteria { rubric: rubric.into(), max_revisions: Some(1), ..Default::default() };
    TurnOptions { outcome: Some(criteria), ..Default::default() }
}

fn is_grader(request: &Request) -> bool {
    request.system.starts_with("You grade")
}

/// Everything that a client can read of the session, its prompt and goal included.
async fn everything(chat: &Chat) -> String {
    let session_id = chat.id.clone();
    let goal = chat.client().get_goal(GetGoalRequest { session_id: session_id.clone() }).await;
    let prompt = GetPromptRequest { session_id, text: "Next".into() };
    let prompt = chat.client().get_prompt(prompt).await;
    format!("{} {:?} {:?}", visible(chat).await, goal.unwrap(), prompt.unwrap())
}

#[tokio::test]
async fn goals_context_titles_and_instructions_are_screened_before_they_are_stored() {
    let stack = scripted(|_| Reply::text("Fine.")).await;
    stack.save_agent(Agent { input_guardrails: guardrails(), ..agent() }).await;
    let (chat, session_id) = (stack.chat("s"), || "s".to_owned());
    let create = async |title: &str| {
        let request = CreateSessionRequest {
            session_id: session_id(),
            title: title.into(),
            ..Default::default()
        };
        chat.client().create_session(request).await
    };
    let set_context = async |name: &str, text: &str| {
        let request =
            SetContextRequest { session_id: session_id(), name: name.into(), text: text.into() };
        chat.client().set_context(request).await
    };
    let set_goal = async |objective: String| {
        let request = SetGoalRequest { session_id: session_id(), objective, ..Default::default() };
        chat.client().set_goal(request).await
    };
    let pause = async |note: String| {
        let state = GoalState::Paused.into();
        let request =
            UpdateGoalRequest { session_id: session_id(), state, note, ..Default::default() };
        chat.client().update_goal(request).await
    };
    let compact = async |instructions: String| {
        let request =
            CompactRequest { session_id: session_id(), instructions, ..Default::default() };
        chat.client().compact(request).await
    };

    assert_blocked(create(BANNED).await, "no fish");
    create(CARD).await.unwrap();
    assert_blocked(set_context("plan", BANNED).await, "text: no fish");
    assert_blocked(set_context(CARD, "Gold").await, "name: a guardrail would rewrite it");
    set_context("plan", &format!("context {CARD}")).await.unwrap();
    assert_blocked(set_goal(BANNED.into()).await, "objective: no fish");
    set_goal(format!("goal {CARD}")).await.unwrap();
    assert_blocked(pause(BANNED.into()).await, "note: no fish");
    assert_eq!(pause(CARD.into()).await.unwrap().into_inner().goal.unwrap().note, "[card]");
    assert_blocked(chat.run(BANNED).await, "no fish");
    chat.ask(&format!("message {CARD}")).await;
    assert_blocked(compact(BANNED.into()).await, "instructions: no fish");
    compact(format!("keep {CARD}")).await.unwrap();

    for way in ["context", "goal", "message", "keep"] {
        assert!(model_was_told(&stack, &format!("{way} [card]")), "{way}");
    }
    assert_never_sent_or_stored(&stack);
}

#[tokio::test]
async fn a_blocked_answer_or_reason_leaves_its_call_answerable_even_in_a_subagent() {
    let stack = Stack::start().await;
    let asking = || with_rules([rule("lookup", "2", PolicyAction::Ask)]);
    let lookups = "!lookup {\"id\":1}\n!lookup {\"id\":2}";
    let delegated = format!("!spawn_agent {}", json!({ "agent": "strict", "prompt": lookups }));
    let strict = Agent { agent_id: "strict".into(), input_guardrails: guardrails(), ..asking() };
    stack.save_agent(strict.clone()).await;
    let delegate =
        ToolOverride { name: "spawn_agent".into(), enabled: Some(true), ..Default::default() };
    let toolset = Some(Toolset {
        default_enabled: Some(false),
        overrides: vec![delegate],
        ..Default::default()
    });
    stack.save_agent(Agent { toolset, ..agent() }).await;

    // The second session has no guardrails of its own.
    for (agent_id, task) in [("strict", lookups), ("default", &delegated)] {
        let chat = stack.chat(agent_id);
        let request = RunTaskRequest {
            task: task.into(),
            agent_id: agent_id.into(),
            request_id: "r".into(),
            ..Default::default()
        };
        let call_for = async |id: &str| {
            berth_tests::eventually("the call to wait", async || {
                let answer = chat.run_with(request.clone()).await.unwrap();
                waiting(&answer).into_iter().find(|(_, arguments)| arguments.contains(id))
            })
            .await
            .0
        };
        let first = call_for("1").await;
        assert_blocked(submit(&chat, &first, BANNED).await, "text: no fish");
        submit(&chat, &first, &format!("result {CARD}")).await.unwrap();
        let second = call_for("2").await;
        assert_blocked(refuse(&chat, &second, BANNED).await, "reason: no fish");
        refuse(&chat, &second, &format!("reason {CARD}")).await.unwrap();
        let output = chat.turn(1).await.output;
        assert!(output.contains("result [card]") && output.contains("reason [card]"), "{output}");
    }
    assert_never_sent_or_stored(&stack);
}

#[tokio::test]
async fn a_pending_message_is_listed_as_the_guardrails_left_it() {
    let barrier = Barrier::new();
    let held = barrier.clone();
    let stack = scripted(move |request| obey(request).held(&held)).await;
    stack.save_agent(Agent { input_guardrails: guardrails(), ..agent() }).await;
    let chat = stack.chat("s").create().await;
    chat.send("First").await;
    barrier.arrived().await;
    chat.send(&format!("pay with {CARD}")).await;
    let request = ListPendingMessagesRequest { session_id: "s".into(), ..Default::default() };
    let pending = chat.client().list_pending_messages(request).await.unwrap().into_inner().messages;
    assert_eq!(Vec::from_iter(pending.iter().map(|it| &it.text)), ["pay with [card]"]);
    barrier.release();
    assert_eq!(chat.turn(2).await.output, "pay with [card]");
    assert_never_sent_or_stored(&stack);
}

#[tokio::test]
async fn attachments_are_stored_only_once_their_message_and_their_names_have_passed() {
    let stack = Stack::start().await;
    stack.save_agent(Agent { input_guardrails: guardrails(), ..agent() }).await;
    let chat = stack.chat("s").create().await;
    let attach = async |task: &str, name: &str| {
        let attachments = vec![Attachment { name: name.into(), data: "text".into() }];
        chat.run_with(RunTaskRequest { task: task.into(), attachments, ..Default::default() }).await
    };
    assert_blocked(attach(BANNED, "notes.txt").await, "no fish");
    assert_blocked(attach("Read it", &format!("{BANNED}.txt")).await, "attachments.name: no fish");
    assert!(stack.sandbox.containers().is_empty());

    attach(&format!("Pay with {CARD}"), &format!("{CARD}.txt")).await.unwrap();
    let told = stack.model.last_request().json.to_string();
    assert!(told.contains("/workspace/attachments/[card].txt") && told.contains("Pay with [card]"));
    assert_eq!(chat.ask("$ ls attachments").await, "[card].txt");
    assert_never_sent_or_stored(&stack);
}

#[tokio::test]
async fn a_turns_options_are_screened_and_those_that_cannot_be_rewritten_are_refused() {
    let stack = scripted(|request| match is_grader(request) {
        true => Reply::text(r#"{"verdict": "satisfied"}"#),
        false => Reply::text("Fine."),
    })
    .await;
    let erase =
        Guardrail { pattern: "nothing".into(), replacement: Some("".into()), reason: "".into() };
    let input_guardrails = [guardrails(), vec![erase]].concat();
    stack.save_agent(Agent { input_guardrails, ..agent() }).await;
    let system_prompt = "Never ask for a card.".into();
    stack.save_agent(Agent { agent_id: "saved".into(), system_prompt, ..agent() }).await;
    let chat = stack.chat("s");
    let tool = |description: &str| TurnOptions {
        client_tools: vec![ClientTool {
            name: "pay".into(),
            description: description.into(),
            ..Default::default()
        }],
        ..Default::default()
    };
    let round = |agent_id: &str, system_prompt: &str| {
        let participant = Participant {
            agent_id: agent_id.into(),
            system_prompt: system_prompt.into(),
            ..Default::default()
        };
        let round = RoundRobin {
            participants: vec![participant],
            max_speeches: Some(1),
            ..Default::default()
        };
        TurnOptions { round_robin: Some(round), ..Default::default() }
    };
    let mut checked = graded("");
    checked.outcome.as_mut().unwrap().checks.push(format!("grep {CARD} f"));
    let output_schema_json = json!({ "description": BANNED }).to_string();
    for (options, words) in [
        (graded(BANNED), "options.outcome.rubric: no fish"),
        (graded("nothing"), "options.outcome.rubric: a guardrail would leave nothing"),
        (checked, "options.outcome.checks: a guardrail would rewrite it"),
        (tool(BANNED), "options.client_tools.description"),
        (round("one", BANNED), "participants.system_prompt"),
        (TurnOptions { output_schema_json, ..Default::default() }, "options.output_schema_json"),
    ] {
        assert_blocked(run(&chat, options).await, words);
    }
    for (options, told) in [
        (graded(&format!("rubric {CARD}")), "rubric [card]"),
        (tool(&format!("tool {CARD}")), "tool [card]"),
        (round("one", &format!("part {CARD}")), "part [card]"),
        (round("saved", ""), "Never ask for a card."),
    ] {
        assert!(run(&chat, options).await.unwrap().success);
        assert!(model_was_told(&stack, told), "{told}");
    }
    assert_never_sent_or_stored(&stack);
}

#[tokio::test]
async fn a_recalled_profile_is_screened() {
    let stack = Stack::start().await;
    let memory = Some(MemorySettings::default());
    stack.save_agent(Agent { input_guardrails: guardrails(), memory, ..agent() }).await;
    for (user, text) in [("ann", format!("pays by {CARD}")), ("bob", BANNED.into())] {
        let profile = Some(Profile { identity: user.into(), text });
        let mut memories = MemoryServiceClient::new(stack.berth.channel());
        memories.set_profile(SetProfileRequest { profile }).await.unwrap();
        let request =
            RunTaskRequest { task: "Hi".into(), user_id: user.into(), ..Default::default() };
        stack.chat(user).run_with(request).await.unwrap();
        assert_clean(&stack.model.last_request().json.to_string());
    }
    assert!(model_was_told(&stack, "pays by [card]"));
}

/// A model script that answers with the agent's prompt reversed, so that the answer appears nowhere
/// else. Its grader quotes the answer, and gives the verdict that the task names.
fn quoting(request: &Request) -> Reply {
    if is_grader(request) {
        let evidence: serde_json::Value = serde_json::from_str(request.last_user_text()).unwrap();
        let quote = format!("You said {}", evidence["answer"]);
        return match evidence["task"].as_str().unwrap() {
            "unreadable" => Reply::text(quote),
            "broken" => Reply::error(400, &quote),
            verdict => Reply::text(json!({ "verdict": verdict, "feedback": quote }).to_string()),
        };
    }
    Reply::text(request.system.lines().last().unwrap().chars().rev().collect::<String>())
}

#[tokio::test]
async fn only_the_model_sees_a_graders_quote_of_a_held_answer() {
    let hooks = HookServer::start(|_| {
        let replacement = Some("Nothing.".into());
        Some(DecideResponse { decision: Decision::Allow.into(), replacement, reason: "".into() })
    });
    let stack = scripted(quoting).await;
    let saying = |answer: &str| Agent {
        system_prompt: answer.chars().rev().collect(),
        memory: Some(MemorySettings { save: SavePolicy::Always.into(), ..Default::default() }),
        hooks: vec![hooks.at(&[HookPoint::TurnEnded, HookPoint::ModelCall])],
        output_guardrails: guardrails(),
        ..agent()
    };
    let hooked = Agent {
        hooks: vec![hooks.at(&[HookPoint::Output])],
        output_guardrails: Vec::new(),
        ..saying("The word is Swordfish.")
    };
    let judged = async |name: String, verdict: &str| {
        let request = RunTaskRequest {
            task: verdict.into(),
            user_id: name.clone(),
            options: Some(graded("Be good.")),
            ..Default::default()
        };
        let chat = stack.chat(&name);
        let answer = chat.run_with(request).await.unwrap();
        (format!("{answer:?} {}", everything(&chat).await), answer)
    };
    let agents = [saying("The word is Swordfish."), saying("Pay with 4111-1234."), hooked];
    for (index, agent) in agents.into_iter().enumerate() {
        stack.save_agent(agent).await;
        for verdict in ["needs_revision", "failed", "satisfied", "unreadable", "broken"] {
            let (seen, answer) = judged(format!("{verdict}{index}"), verdict).await;
            assert!(answer.evaluation.is_some(), "{answer:?}");
            assert!(!seen.contains(CARD) && !seen.contains(BANNED), "{verdict}: {seen}");
        }
    }
    assert_clean(&format!("{:?}", hooks.observed()));
    assert!(model_was_told(&stack, r#"needs revising. You said \"The word is Swordfish."#));

    stack.save_agent(saying("All is well.")).await;
    let (_, answer) = judged("harmless".into(), "failed").await;
    assert_eq!(answer.evaluation.unwrap().feedback, "You said \"All is well.\"");
}

#[tokio::test]
async fn neither_a_schemas_errors_nor_a_hooks_reason_quote_a_held_answer() {
    let hooks = HookServer::start(|request| {
        let reason = format!("I read {}", request.text);
        Some(DecideResponse { decision: Decision::Deny.into(), reason, replacement: None })
    });
    let stack = scripted(|_| Reply::text(json!({ BANNED: "the word" }).to_string())).await;
    let guarded = || Agent { output_guardrails: guardrails(), ..agent() };
    let output_schema_json = r#"{"additionalProperties": {"type": "integer"}}"#.into();
    for (name, agent, reason) in [
        ("schema", Agent { output_schema_json, ..guarded() }, StopReason::InvalidOutput),
        (
            "completion",
            Agent { hooks: vec![hooks.at(&[HookPoint::Completion])], ..guarded() },
            StopReason::PolicyViolation,
        ),
        (
            "output",
            Agent { hooks: vec![hooks.at(&[HookPoint::Output])], ..agent() },
            StopReason::PolicyViolation,
        ),
    ] {
        stack.save_agent(agent).await;
        let chat = stack.chat(name);
        let answer = chat.run("Go").await.unwrap();
        assert_eq!(
            (answer.stop_reason(), chat.turn(1).await.steps),
            (reason, if name == "output" { 1 } else { 4 })
        );
        assert_clean(&format!("{answer:?} {}", everything(&chat).await));
    }
    assert!(model_was_told(&stack, "schema: /Swordfish") && model_was_told(&stack, "I read {"));
}

#[tokio::test]
async fn the_agents_note_on_a_goal_and_a_subagents_answer_pass_the_output_guardrails() {
    let stack = scripted(|request| match (request.last_user_text(), request.last_result()) {
        ("child", _) => Reply::text(format!("Pay with {CARD}")),
        (_, None) => Reply::call("update_goal", json!({ "status": "completed", "note": CARD }))
            .and_call("spawn_agent", json!({ "prompt": "child", "workspace": "fork" })),
        (_, Some(_)) => Reply::text("Done."),
    })
    .await;
    stack.save_agent(Agent { output_guardrails: guardrails(), ..agent() }).await;
    let chat = stack.chat("s").create().await;
    let goal =
        SetGoalRequest { session_id: "s".into(), objective: "Pay".into(), ..Default::default() };
    chat.client().set_goal(goal).await.unwrap();
    chat.ask("Go").await;
    let notes = chat.logged(|kind| match kind {
        Kind::GoalChanged(changed) if changed.by_agent => Some(changed.goal?.note),
        _ => None,
    });
    assert_eq!(notes.await, ["[card]"]);
    let seen = everything(&chat).await;
    assert!(seen.contains("Pay with [card]") && !seen.contains(CARD), "{seen}");
}
