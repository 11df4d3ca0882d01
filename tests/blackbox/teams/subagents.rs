//! Tests sub-agents, which the API calls threads.

use std::time::Duration;

use berth_api::v1::event::Kind;
use berth_api::v1::*;
use berth_tests::model::Reply;
use berth_tests::{Postgres, eventually};
use serde_json::{Value, json};
use tonic::Code;

use crate::control::{agent, resolve, rule, submit, waiting, with_rules};
use crate::long_work::scripted;
use crate::sessions::{Chat, GATE, Gate, Stack, obey};

fn spawn(prompt: &str) -> String {
    spawn_with(prompt, json!({}))
}

fn spawn_with(prompt: &str, mut arguments: Value) -> String {
    arguments["prompt"] = prompt.into();
    format!("!spawn_agent {arguments}")
}

async fn subagents(chat: &Chat) -> Vec<Chat> {
    let request = ListSessionsRequest { parent_session_id: chat.id.clone(), ..Default::default() };
    let listed = chat.client().list_sessions(request).await.unwrap().into_inner().sessions;
    let child = |session: Session| {
        let mut child = chat.clone();
        child.id = session.session_id;
        child
    };
    listed.into_iter().map(child).collect()
}

#[tokio::test]
async fn a_subagent_shares_the_files_but_not_the_shell_and_its_usage_counts_for_its_parent() {
    let stack = scripted(|request| obey(request).usage(100, 10, 0)).await;
    let chat = stack.chat("a");
    let task = format!(
        "$ mine=1; echo hi > f\n{}",
        spawn("$ cat f; echo \"<$mine>\"; mine=2; echo back > g\n>>> x = 1")
    );
    let answer = chat.run(&task).await.unwrap();
    assert!(
        answer.output.contains("hi\n<>")
            && answer.output.contains("[Agent 1 completed: 2 steps, 220 tokens"),
        "{answer:?}"
    );
    assert_eq!(answer.usage.unwrap().input_tokens, 400);
    assert_eq!(chat.ask("$ cat g; echo $mine").await, "back\n1");

    let [child] = &subagents(&chat).await[..] else { panic!() };
    assert_eq!(child.run("More").await.unwrap_err().code(), Code::FailedPrecondition);
    eventually("the child's interpreters to end", async || {
        (chat.ask("$ pgrep -c python").await.starts_with('0')).then_some(())
    })
    .await;
    let roots = chat.client().list_sessions(ListSessionsRequest::default()).await.unwrap();
    assert_eq!((roots.into_inner().sessions.len(), stack.sandbox.containers().len()), (1, 1));
}

#[tokio::test]
async fn spawns_in_one_step_run_at_once_on_forks_that_are_then_removed() {
    let barrier = berth_tests::model::Barrier::new();
    let held = barrier.clone();
    let stack = scripted(move |request| {
        if request.last_user_text().starts_with("$ echo try") {
            obey(request).held(&held)
        } else {
            obey(request)
        }
    })
    .await;
    let chat = stack.chat("a").create().await;
    let tries = ["A", "B"].map(|name| {
        spawn_with(&format!("$ echo try {name} >> f; cat f"), json!({ "workspace": "fork" }))
    });
    chat.send(&format!("$ echo base > f\n{}", tries.join("\n"))).await;
    barrier.arrivals(2).await;
    barrier.release();
    let output = chat.turn(1).await.output;
    assert!(output.contains("base\ntry A\n\n") && output.contains("base\ntry B\n\n"), "{output}");
    assert_eq!(chat.ask("$ cat f").await, "base");
    eventually("the forks to go", async || (stack.sandbox.containers().len() == 1).then_some(()))
        .await;
}

#[tokio::test]
async fn a_limit_or_a_wrong_name_is_an_error_that_the_model_can_act_on() {
    let stack = Stack::start().await;
    let chat = stack.chat("a");
    let deep = (0..4).fold("Too deep".to_owned(), |prompt, _| spawn(&prompt));
    assert!(chat.ask(&deep).await.starts_with("Not run: agents may be nested 3 deep"));
    let many = chat.ask(&vec![spawn("Hi"); 9].join("\n")).await;
    assert!(many.matches("completed").count() == 8 && many.contains("a turn may start 8 agents"));
    for (arguments, problem) in [
        (json!({ "agent": "nobody" }), "there is no agent \"nobody\""),
        (json!({ "model": "nowhere/x" }), "must be PROVIDER/MODEL"),
        (json!({ "tools": "root" }), "there is no tool scope \"root\""),
        (json!({ "max_steps": 1 }), "[It gave no final message.]"),
    ] {
        let output = chat.ask(&spawn_with("$ true", arguments)).await;
        assert!(output.contains(problem), "{output}");
    }
}

#[tokio::test]
async fn a_subagent_never_has_more_rights_than_its_parent() {
    let stack = Stack::start().await;
    let mut parent = with_rules([rule("bash", "sudo", PolicyAction::Deny)]);
    parent.policies.insert(
        "quiet".into(),
        Policy { rules: vec![rule("bash", "echo", PolicyAction::Deny)], ..Default::default() },
    );
    parent.toolset.as_mut().unwrap().overrides =
        vec![ToolOverride { name: "python".into(), enabled: Some(false), ..Default::default() }];
    stack.save_agent(parent).await;
    let model = Some(ModelSettings { name: "openai/other".into(), ..Default::default() });
    stack
        .save_agent(Agent {
            agent_id: "free".into(),
            system_prompt: "Anything goes.".into(),
            model,
            ..agent()
        })
        .await;
    let chat = stack.chat("a");

    let output = chat.ask(&spawn_with("$ sudo true\n>>> 1", json!({ "agent": "free" }))).await;
    assert!(
        output.contains("POLICY_VIOLATION") && output.contains("\"python\" does not exist"),
        "{output}"
    );
    assert!(
        stack.model.requests()[1].system.ends_with("Anything goes.")
            && stack.model.requests()[1].json["model"] == "other"
    );
    assert!(
        chat.ask(&spawn_with("$ echo hi", json!({ "tools": "quiet" })))
            .await
            .contains("POLICY_VIOLATION")
    );
    chat.ask(&spawn_with("Look", json!({ "tools": "read_only" }))).await;
    assert_eq!(
        stack.model.requests().iter().rev().nth(1).unwrap().tools,
        ["read", "glob", "grep", "todo_write"]
    );
}

#[tokio::test]
async fn a_background_subagent_can_be_checked_waited_for_and_cancelled() {
    let background =
        |prompt: &str| Reply::call("spawn_agent", json!({ "prompt": prompt, "background": true }));
    let check = |handle: i32, action: &str| {
        Reply::call("check_agent", json!({ "handle": handle, "action": action }))
    };
    let steps = [
        background("$ sleep 1000"),
        background("Quick"),
        check(2, "wait"),
        check(1, "status"),
        check(1, "cancel"),
        check(7, "wait"),
        background("$ sleep 1000"),
        Reply::text("Early."),
        Reply::text("Done."),
    ];
    let stack = scripted(move |request| {
        if request.user_texts()[0] == "Lead" {
            steps[request.step()].clone()
        } else {
            obey(request)
        }
    })
    .await;
    assert_eq!(stack.chat("a").ask("Lead").await, "Done.");
    let last = stack.model.requests().into_iter().rfind(|request| request.step() == 8).unwrap();
    let results = last.results();
    for (index, part) in [
        (2, "Quick"),
        (3, "Agent 1 is running"),
        (4, "Agent 1 failed"),
        (5, "No agent of this turn"),
    ] {
        assert!(results[index].text.contains(part), "{results:?}");
    }
    assert!(last.last_user_text().contains("[3] are still running"));
    assert!(
        stack
            .chat("a")
            .logged(|kind| matches!(kind, Kind::ThreadEnded(_)).then_some(()))
            .await
            .len()
            == 3
    );
}

#[tokio::test]
async fn interrupts_and_deletion_propagate_to_subagents() {
    let stack = Stack::start().await;
    let chat = stack.chat("a").create().await;
    chat.send(&spawn(&spawn(&format!("$ {GATE}")))).await;
    let gate = Gate::reached(&stack.sandbox).await;
    assert_eq!(chat.interrupt().await.unwrap().stop_reason(), StopReason::Interrupted);
    assert!(!gate.is_waiting());
    let child = subagents(&chat).await.remove(0);
    let grandchild = subagents(&child).await.remove(0);
    assert_eq!(grandchild.get().await.last_stop_reason(), StopReason::Interrupted);

    chat.send(&spawn_with(&format!("$ {GATE}"), json!({ "workspace": "fork" }))).await;
    Gate::reached(&stack.sandbox).await;
    chat.delete().await;
    assert_eq!(grandchild.try_get().await.unwrap_err().code(), Code::NotFound);
    eventually("the sandboxes to go", async || stack.sandbox.containers().is_empty().then_some(()))
        .await;
}

#[tokio::test]
async fn a_subagent_that_never_ends_fails_at_its_time_limit() {
    let stack =
        scripted(
            |request| {
                if request.last_user_text() == "Hang" { Reply::silence() } else { obey(request) }
            },
        )
        .await;
    let output = stack.chat("a").ask(&spawn_with("Hang", json!({ "timeout_ms": 300 }))).await;
    assert!(output.contains("Agent 1 failed (the turn reached its limit of 300ms"), "{output}");
    assert!(stack.model.last_request().new_results()[0].is_error);
}

#[tokio::test]
async fn approvals_surface_at_the_root_and_a_restart_repeats_no_earlier_action() {
    let mut stack = Stack::start().await;
    stack.save_agent(with_rules([rule("bash", "deploy", PolicyAction::Ask)])).await;
    let chat = stack.chat("a");
    let task = spawn(&spawn("$ echo x >> runs\n$ echo deploy\n!lookup {\"id\":7}"));
    let [(approval, arguments)] = &waiting(&chat.run_as("r", &task).await.unwrap())[..] else {
        panic!()
    };
    assert!(approval.starts_with("t1-t1-call_") && arguments.contains("echo deploy"));

    stack.berth.restart().await;
    assert_eq!(submit(&chat, approval, "wrong kind").await.unwrap_err().code(), Code::NotFound);
    resolve(&chat, approval, true).await.unwrap();
    assert_eq!(resolve(&chat, approval, true).await.unwrap_err().code(), Code::NotFound);
    let [(lookup, _)] = &waiting(&chat.run_as("r", &task).await.unwrap())[..] else { panic!() };
    submit(&chat, lookup, "seven").await.unwrap();
    assert!(chat.run_as("r", &task).await.unwrap().output.contains("deploy\nseven"));
    assert_eq!(chat.ask("$ cat runs").await, "x");
}

#[tokio::test]
async fn waiting_parents_free_their_slots_for_their_subagents() {
    let stack = Stack::with(|launch| launch.flag("max-live-sessions", 1)).await;
    let task = [spawn(&spawn("$ echo deep")), spawn("$ echo wide")].join("\n");
    let output = stack.chat("a").ask(&task).await;
    assert!(output.starts_with("deep") && output.contains("wide"), "{output}");
}

async fn a_tree_survives_kills(mut stack: Stack) {
    let level = |prompt: String| [spawn(&prompt), spawn(&prompt)].join("\n");
    let chat = stack.chat("a").create().await;
    chat.send(&level(level(level("$ echo x >> runs; sleep 0.3; echo leaf".into())))).await;
    let mut random = fastrand::Rng::with_seed(8);
    for _ in 0..12 {
        // The delay only varies when the kill happens. Nothing depends on its length.
        tokio::time::sleep(Duration::from_millis(random.u64(0..300))).await;
        stack.berth.restart().await;
    }
    let result = chat.turn(1).await;
    assert_eq!((result.success, result.output.matches("leaf").count()), (true, 8), "{result:?}");

    let (mut unvisited, mut visited) = (vec![chat.clone()], 0);
    while let Some(session) = unvisited.pop() {
        let below = subagents(&session).await;
        let count = async |wanted: fn(&Kind) -> bool| {
            session.logged(|kind| wanted(&kind).then_some(())).await.len()
        };
        assert_eq!(count(|kind| matches!(kind, Kind::TurnStarted(_))).await, 1);
        assert_eq!(count(|kind| matches!(kind, Kind::ThreadStarted(_))).await, below.len());
        assert_eq!(count(|kind| matches!(kind, Kind::ThreadEnded(_))).await, below.len());
        unvisited.extend(below);
        visited += 1;
    }
    assert_eq!((visited, chat.ask("$ wc -l < runs").await.as_str()), (15, "8"));
}

#[tokio::test]
async fn a_tree_three_deep_starts_each_subagent_once_through_kills_on_sqlite() {
    a_tree_survives_kills(Stack::start().await).await;
}

#[tokio::test]
async fn a_tree_three_deep_starts_each_subagent_once_through_kills_on_postgres() {
    let postgres = Postgres::start().await;
    a_tree_survives_kills(
        Stack::with(|launch| launch.flag("database", postgres.url()).flag("lease", "1s")).await,
    )
    .await;
}

#[tokio::test]
async fn a_fork_below_a_shared_subagent_has_the_files_and_can_be_continued() {
    let stack = Stack::start().await;
    let chat = stack.chat("a");
    let forked = spawn_with("$ cat f; echo more >> f", json!({ "workspace": "fork" }));
    assert!(chat.ask(&format!("$ echo base > f\n{}", spawn(&forked))).await.contains("base"));
    let child = subagents(&chat).await.remove(0);
    let fork = async |source: &Chat| {
        let request = ForkSessionRequest {
            session_id: source.id.clone(),
            new_session_id: "b".into(),
            ..Default::default()
        };
        chat.client().fork_session(request).await
    };
    assert_eq!(fork(&child).await.unwrap_err().code(), Code::FailedPrecondition);
    fork(&subagents(&child).await[0]).await.unwrap();
    assert_eq!(stack.chat("b").ask("$ cat f").await, "base\nmore");
}

#[tokio::test]
async fn subagents_are_never_granted_more_than_their_parent_has_left() {
    let stack = scripted(|request| match (request.user_texts()[0], request.step()) {
        ("Lead", 0..3) => {
            Reply::call("spawn_agent", json!({ "prompt": "Wait", "background": true }))
                .usage(100, 0, 0)
        }
        ("Lead", _) => Reply::text("Done.").usage(1, 0, 0),
        _ => Reply::silence(),
    })
    .await;
    stack
        .save_agent(Agent {
            limits: Some(Limits { max_total_tokens: Some(2_100), ..Default::default() }),
            ..agent()
        })
        .await;
    let chat = stack.chat("a");
    chat.ask("Lead").await;
    let grants = chat.logged(|kind| match kind {
        Kind::ThreadStarted(started) => started.limits?.max_total_tokens,
        _ => None,
    });
    assert_eq!(grants.await, [1_000, 450, 175]);
}
