//! Tests round-robin turns, in which several participants speak in order.

use berth_api::v1::*;
use berth_shared::status::{field, reason};
use berth_tests::model::{Message, Reply, Request};
use serde_json::json;
use tonic::Code;

use super::run;
use crate::long_work::scripted;
use crate::sessions::Stack;

fn participant(name: &str) -> Participant {
    Participant {
        agent_id: name.into(),
        system_prompt: format!("Be the {name}."),
        ..Default::default()
    }
}

fn round(
    participants: impl Into<Vec<Participant>>,
    change: impl FnOnce(&mut RoundRobin),
) -> TurnOptions {
    let mut round = RoundRobin { participants: participants.into(), ..Default::default() };
    change(&mut round);
    TurnOptions { round_robin: Some(round), ..Default::default() }
}

fn speeches(answer: &RunTaskResponse) -> Vec<String> {
    let speeches = answer.round.iter().flat_map(|round| &round.speeches);
    speeches
        .map(|speech| {
            format!("{} {} {}", speech.agent_id, speech.output, speech.called_required_tool)
        })
        .collect()
}

fn write_and_review(request: &Request) -> Reply {
    match (request.system.ends_with("Be the writer."), request.step()) {
        (true, step) => Reply::reasoning("Hm.").and_text(format!("Draft {step}")),
        (false, _) if request.last_user_text() == "writer: Draft 1" => Reply::text("Ship it!"),
        (false, _) => Reply::text("Again"),
    }
}

#[tokio::test]
async fn participants_speak_in_turn_and_read_each_other_under_their_names() {
    let stack = scripted(write_and_review).await;
    let model = Some(ModelSettings { name: "openai-chat/critic".into(), ..Default::default() });
    stack
        .save_agent(Agent {
            agent_id: "reviewer".into(),
            system_prompt: "Find fault.".into(),
            model,
            ..Default::default()
        })
        .await;
    let pair = [
        participant("writer"),
        Participant { system_prompt: String::new(), ..participant("reviewer") },
    ];

    let answer = run(&stack.chat("a"), "A haiku", round(pair.clone(), |_| ())).await.unwrap();
    assert_eq!(
        speeches(&answer),
        ["writer Draft 0 false", "reviewer Again false", "writer Draft 1 false"]
    );
    assert_eq!((answer.success, answer.round.unwrap().end()), (true, RoundEnd::Limit));
    let requests = stack.model.requests();
    assert!(
        requests[1].system.ends_with("Find fault.")
            && requests[1].json["model"] == "critic"
            && requests[1].tools.is_empty()
    );
    assert!(
        matches!(&requests[2].messages[..], [_, Message::Assistant { text, .. }, Message::User(other)] if text == "Draft 0" && other == "reviewer: Again")
    );

    let closing = round(pair, |round| {
        (round.max_speeches, round.closing_phrase) = (Some(9), "ship IT".into())
    });
    let answer = run(&stack.chat("b"), "A haiku", closing).await.unwrap();
    assert_eq!(
        (speeches(&answer).len(), answer.round.unwrap().end()),
        (4, RoundEnd::ClosingPhrase)
    );
    let alone =
        run(&stack.chat("c"), "A haiku", round([participant("writer")], |_| ())).await.unwrap();
    assert_eq!(alone.output, "Draft 2");
}

#[tokio::test]
async fn a_required_tool_runs_with_its_preset_input_and_strict_mode_insists_on_it() {
    let stack = scripted(|request| match request.last_result() {
        Some(result) => Reply::text(result.trim()),
        None if request.system.ends_with("Be the keen.") => {
            Reply::call("bash", json!({ "command": "echo mine" }))
        }
        None => Reply::text("No need"),
    })
    .await;
    let required_tool = Some(RequiredTool {
        name: "bash".into(),
        arguments_json: r#"{"command":"echo preset"}"#.into(),
    });
    let pair = ["keen", "lazy"]
        .map(|name| Participant { required_tool: required_tool.clone(), ..participant(name) });

    let auto = run(&stack.chat("a"), "Go", round(pair.clone(), |_| ())).await.unwrap();
    assert_eq!(speeches(&auto), ["keen preset true", "lazy No need false", "keen preset true"]);
    assert_eq!(stack.model.requests()[2].user_texts(), ["Go", "keen: preset"]);
    let strict =
        run(&stack.chat("b"), "Go", round(pair, |round| round.set_mode(RoundMode::Strict)))
            .await
            .unwrap();
    assert_eq!((strict.stop_reason(), speeches(&strict).len()), (StopReason::PolicyViolation, 1));
    assert_eq!(strict.round.unwrap().end(), RoundEnd::Stopped);
}

#[tokio::test]
async fn a_bad_round_is_a_policy_violation_that_names_the_field() {
    let stack = Stack::start().await;
    let requiring = |name: &str| {
        vec![Participant {
            required_tool: Some(RequiredTool { name: name.into(), ..Default::default() }),
            ..participant("a")
        }]
    };
    for (task, participants, wanted) in [
        (" ", vec![participant("a")], "task"),
        ("Go", vec![], "participants"),
        ("Go", vec![participant(" ")], "participants[0].agent_id"),
        ("Go", requiring(""), "participants[0].required_tool.name"),
        ("Go", requiring("teleport"), "participants[0].required_tool.name"),
        (
            "Go",
            vec![Participant { tools: vec![String::new()], ..participant("a") }],
            "participants[0].tools[0]",
        ),
    ] {
        let status = run(&stack.chat("a"), task, round(participants, |_| ())).await.unwrap_err();
        assert_eq!(
            (status.code(), reason(&status).as_deref()),
            (Code::InvalidArgument, Some("POLICY_VIOLATION"))
        );
        assert!(field(&status).unwrap().ends_with(wanted), "{status:?}");
    }
}
