//! Tests pruning and summarising a conversation to fit the context window.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use berth_api::v1::event::Kind;
use berth_api::v1::*;
use berth_tests::eventually;
use berth_tests::model::{Barrier, Message, Reply, Request};
use parking_lot::Mutex;
use serde_json::json;

use super::{compact, scripted, set_context, set_goal, wants_summary};
use crate::control::hook_server::HookServer;
use crate::sessions::{Chat, Stack, obey};

fn agent(window: i32) -> Agent {
    Agent {
        model: Some(ModelSettings { context_window: Some(window), ..Default::default() }),
        limits: Some(Limits { max_steps: Some(5_000), ..Default::default() }),
        ..crate::control::agent()
    }
}

fn tokens(request: &Request) -> usize {
    request.json.to_string().len() / 4
}

async fn summaries(chat: &Chat) -> Vec<ContextCompacted> {
    chat.logged(|kind| match kind {
        Kind::ContextCompacted(compacted) => Some(compacted),
        _ => None,
    })
    .await
}

#[tokio::test(flavor = "multi_thread")]
async fn two_thousand_steps_fit_a_small_window_and_requests_only_grow_within_an_epoch() {
    const TASK: &str = "Count to two thousand, one step at a time.";
    let (steps, epochs) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
    let (counter, breaks, last) = (steps.clone(), epochs.clone(), Mutex::new(Vec::new()));
    let stack = scripted(move |request| {
        assert!(
            request.headers["content-length"].to_str().unwrap().parse::<usize>().unwrap() / 4
                < 32_000
        );
        if wants_summary(request) {
            return Reply::text("Counting.");
        }
        assert!(request.user_texts().contains(&TASK));
        let before = std::mem::replace(&mut *last.lock(), request.messages.clone());
        breaks.fetch_add(usize::from(!request.messages.starts_with(&before)), SeqCst);
        match counter.fetch_add(1, SeqCst) {
            2_000 => Reply::text("Done."),
            step => Reply::reasoning("Next.").and_bash(format!("printf '%01024d' {step}")),
        }
    })
    .await;
    stack.model.stop_recording();
    stack.save_agent(agent(32_000)).await;
    let chat = stack.chat("a").create().await;
    chat.send(TASK).await;
    for mark in (100..=2_000).step_by(100) {
        eventually("more steps", async || (steps.load(SeqCst) > mark).then_some(())).await;
    }
    let result = chat.turn(1).await;
    assert_eq!((result.output.as_str(), result.steps), ("Done.", 2_001), "{result:?}");

    let cuts = chat
        .logged(|kind| {
            matches!(kind, Kind::ResultsPruned(_) | Kind::ContextCompacted(_)).then_some(())
        })
        .await;
    assert!((10..200).contains(&cuts.len()) && !summaries(&chat).await.is_empty());
    assert!(epochs.load(SeqCst) <= cuts.len());
}

#[tokio::test]
async fn a_truncated_result_is_saved_in_full_where_the_model_can_read_it() {
    let stack = Stack::start().await;
    let chat = stack.chat("a");
    let cut = chat.ask("$ seq 100000").await;
    assert!(cut.len() < 31_000 && !cut.contains("\n50000\n"));
    let path = cut.lines().next().unwrap().trim_end_matches(']').rsplit(' ').next().unwrap();
    assert_eq!(chat.ask(&format!("$ sed -n 50000p {path}; ls /workspace")).await, "50000");
}

#[tokio::test]
async fn two_compactions_keep_the_goal_the_context_and_the_latest_instruction_which_comes_last() {
    let barrier = Barrier::new();
    let (held, steps) = (barrier.clone(), AtomicUsize::new(0));
    let stack = scripted(move |request| match wants_summary(request) {
        true => Reply::text("Some talk."),
        false => match steps.fetch_add(1, SeqCst) {
            0 => Reply::text("x".repeat(3_000)).and_bash("true").held(&held),
            1..30 => Reply::text("x".repeat(3_000)).and_bash(format!("echo {steps:?}")),
            30 => Reply::call("update_goal", json!({ "status": "completed" })),
            _ => Reply::text("Done."),
        },
    })
    .await;
    stack.save_agent(agent(12_000)).await;
    let chat = stack.chat("a").create().await;
    set_goal(&chat, "Ship the parser", GoalBudget::default()).await;
    set_context(&chat, "branch", "release-7").await.unwrap();
    chat.send("Write the lexer.").await;
    barrier.arrived().await;
    chat.try_send("", "Use tabs.", Delivery::Steer).await.unwrap();
    barrier.release();
    assert!(chat.turn(1).await.success);

    assert!(summaries(&chat).await.len() >= 2);
    let last = stack.model.requests().into_iter().rfind(|request| !wants_summary(request)).unwrap();
    let [summary, "Write the lexer.", "Use tabs."] = last.user_texts()[..] else {
        panic!("{:?}", last.user_texts())
    };
    assert!(
        ["Some talk.", "Ship the parser", "release-7"].iter().all(|part| summary.contains(part))
    );
}

#[tokio::test]
async fn signed_reasoning_in_the_kept_tail_passes_the_prefix_check_then_and_three_turns_later() {
    let stack = scripted(|request| match request.last_result() {
        _ if wants_summary(request) => Reply::text("Earlier."),
        None => {
            Reply::reasoning("Look.").and_text("y".repeat(4_000)).and_bash("true").and_bash("true")
        }
        Some(_) => Reply::reasoning("Seen.").and_text("Done."),
    })
    .await;
    stack.save_agent(agent(12_000)).await;
    let chat = stack.chat("a");
    while chat.ask("Go on.").await == "Done." && summaries(&chat).await.is_empty() {}
    for _ in 0..3 {
        assert_eq!(chat.ask("Go on.").await, "Done.");
    }
    let has_reasoning = |message: &Message| matches!(message, Message::Assistant { reasoning, .. } if !reasoning.is_empty());
    assert!(
        stack
            .model
            .requests()
            .iter()
            .rev()
            .take(4)
            .any(|request| request.messages.iter().any(has_reasoning))
    );
    assert_eq!(stack.model.take_rejections(), [""; 0]);
}

#[tokio::test]
async fn an_overflow_compacts_and_retries_and_a_summary_request_that_overflows_shrinks() {
    let stack = scripted(|request| match tokens(request) {
        4_000.. => Reply::overflow(),
        1_500.. if wants_summary(request) => Reply::overflow(),
        _ if wants_summary(request) => Reply::text("Short."),
        _ => Reply::text("z".repeat(5_000)),
    })
    .await;
    stack.save_agent(Agent { agent_id: "default".into(), ..Default::default() }).await;
    let chat = stack.chat("a");
    for _ in 0..6 {
        chat.ask("More.").await;
    }
    let halved = chat
        .logged(|kind| {
            matches!(kind, Kind::SideCallStarted(call) if call.halvings > 0).then_some(())
        })
        .await;
    assert!(!halved.is_empty());
    assert!(stack.model.last_request().user_texts()[0].contains("Short."));
}

#[tokio::test]
async fn a_tail_that_cannot_fit_stops_clearly_after_a_few_tries_and_the_session_continues() {
    let stack = scripted(|request| match tokens(request) {
        8_000.. => Reply::overflow(),
        _ => Reply::text("Fine."),
    })
    .await;
    let chat = stack.chat("a");
    chat.ask("Hello.").await;
    let answer = chat.run(&"long ".repeat(10_000)).await.unwrap();
    assert_eq!(answer.stop_reason(), StopReason::ContextOverflow);
    assert!(answer.error.ends_with("send less, or use a larger model"), "{}", answer.error);
    assert!(stack.model.requests().len() <= 10);
    assert_eq!(chat.ask("Something short.").await, "Fine.");
}

#[tokio::test]
async fn a_manual_compaction_takes_instructions_uses_another_model_and_survives_a_crash() {
    let barrier = Barrier::new();
    let held = barrier.clone();
    let mut stack = scripted(move |request| {
        if wants_summary(request) {
            Reply::text("They said a lot.").after([Reply::empty().held(&held)])
        } else {
            obey(request)
        }
    })
    .await;
    let model = Some(ModelSettings { name: "openai-chat/small".into(), ..Default::default() });
    stack
        .save_agent(Agent {
            compaction: Some(Compaction { model, ..Default::default() }),
            ..agent(32_000)
        })
        .await;
    let chat = stack.chat("a").create().await;
    assert!(compact(&chat, "").await.unwrap_err().message().contains("nothing to summarise"));
    chat.ask(&"word ".repeat(2_000)).await;

    let request = CompactRequest {
        session_id: "a".into(),
        instructions: "Keep the names.".into(),
        request_id: "once".into(),
    };
    let (mut client, first) = (chat.client(), request.clone());
    tokio::spawn(async move { client.compact(first).await });
    barrier.arrived().await;
    stack.berth.restart().await;
    let saved = chat.client().compact(request).await.unwrap().into_inner();
    assert!(saved.tokens_before - saved.tokens_after > 5_000, "{saved:?}");
    let asked = stack.model.last_request();
    assert!(
        asked.system.ends_with("Keep the names.")
            && asked.tools.is_empty()
            && asked.json["model"] == "small"
    );

    chat.ask("Next.").await;
    assert_eq!(
        stack.model.last_request().user_texts(),
        ["[Earlier messages have given way to this summary.\nThey said a lot.]", "Next."]
    );
    let listed = chat
        .client()
        .list_messages(ListMessagesRequest { session_id: "a".into(), ..Default::default() })
        .await;
    assert_eq!(listed.unwrap().into_inner().messages.len(), 4);
}

#[tokio::test]
async fn a_hook_can_write_the_summary_and_observe_it() {
    let hooks = HookServer::start(|request| {
        let replacement = request.text.contains("user: Hello.").then(|| "A greeting.".into());
        Some(DecideResponse { decision: Decision::Allow.into(), replacement, ..Default::default() })
    });
    let stack = Stack::start().await;
    stack
        .save_agent(Agent {
            hooks: vec![hooks.at(&[HookPoint::Summary, HookPoint::Compaction])],
            ..agent(32_000)
        })
        .await;
    let chat = stack.chat("a");
    chat.ask("Hello.").await;
    compact(&chat, "").await.unwrap();
    let observed = eventually("the observer", async || hooks.observed().pop()).await;
    assert!(
        matches!(observed.kind, Some(Kind::ContextCompacted(done)) if done.text.contains("A greeting."))
    );
    assert_eq!(stack.model.requests().len(), 1);
}

#[tokio::test]
async fn a_summariser_that_fails_is_tried_a_few_times_and_named() {
    let stack = scripted(|request| {
        if wants_summary(request) {
            Reply::error(404, "no summaries")
        } else {
            Reply::text("w".repeat(9_000))
        }
    })
    .await;
    stack.save_agent(Agent { toolset: None, ..agent(6_000) }).await;
    let chat = stack.chat("a");
    let answer = loop {
        let answer = chat.run("More.").await.unwrap();
        if !answer.success {
            break answer;
        }
    };
    assert_eq!(answer.stop_reason(), StopReason::ContextOverflow);
    assert!(
        answer.error.contains("no summaries") && stack.model.requests().len() < 15,
        "{answer:?}"
    );
}

#[tokio::test]
async fn each_large_result_of_one_step_is_shown_in_part() {
    let stack = scripted(obey).await;
    stack.save_agent(agent(32_000)).await;
    let task = Vec::from_iter((1..=4).map(|n| format!("$ echo start{n}; seq 9000; echo end{n}")));
    let seen = stack.chat("a").ask(&task.join("\n")).await;
    for part in (1..=4).flat_map(|n| [format!("start{n}"), format!("end{n}")]) {
        assert!(seen.contains(&part), "no {part}");
    }
    assert_eq!(seen.matches("the whole is in").count(), 4);
}
