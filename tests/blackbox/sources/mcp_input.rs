//! Tests an MCP server's questions for a person.

use std::time::Duration;

use berth_api::v1::InputAction::{Accept, Cancel, Decline};
use berth_api::v1::mcp_server::Transport;
use berth_api::v1::pending_action::Action;
use berth_api::v1::*;
use berth_tests::{eventually, reason};
use serde_json::json;
use tonic::{Code, Status};

use super::mcp_http::{TOKEN, start, with_vault};
use super::mcp_stdio::{SHOP, install_shop};
use super::{NEW, OLD, agent, assert_says, in_both_revisions, server};
use crate::secrets::labels;
use crate::sessions::{Chat, Stack};

const OSLO: &str = r#"{"city":"Oslo"}"#;

in_both_revisions!(
    a_client_answers_declines_cancels_or_interrupts,
    waiting_for_a_person_does_not_use_up_the_calls_time,
    a_server_in_the_sandbox_asks_during_a_cells_call,
);

/// Waits for a question with this message.
async fn asked(chat: &Chat, message: &str) -> InputRequested {
    let open = async || match chat.get().await.pending_actions.pop()?.action? {
        Action::Input(question) if question.message == message => Some(question),
        _ => None,
    };
    eventually(message, open).await
}

async fn answer(
    chat: &Chat,
    question: &InputRequested,
    action: InputAction,
    content: &str,
) -> Result<(), Status> {
    let request = AnswerInputRequest {
        session_id: chat.id.clone(),
        input_id: question.input_id.clone(),
        action: action.into(),
        content_json: content.into(),
        ..Default::default()
    };
    chat.client().answer_input(request).await.map(drop)
}

async fn reply(chat: &Chat, message: &str, action: InputAction, content: &str) {
    answer(chat, &asked(chat, message).await, action, content).await.unwrap();
}

async fn a_client_answers_declines_cancels_or_interrupts(revision: &str) {
    let (shop, _stack, chat) = start(revision).await;
    let waiting = chat.run("!shop__ship {}").await.unwrap();
    assert_eq!((waiting.stop_reason(), waiting.pending_actions.len()), (StopReason::Waiting, 1));
    let first = asked(&chat, "Where to?").await;
    assert_eq!((&*first.name, first.holds_connection), ("shop__ship", revision == OLD));
    let with_secret = json!({ "city": TOKEN }).to_string();
    answer(&chat, &first, Accept, &with_secret).await.unwrap();

    let second = asked(&chat, "How many?").await;
    assert_eq!(reason(answer(&chat, &first, Accept, OSLO).await), "CALL_NOT_OPEN");
    for (content, problem) in [(r#"{"boxes":0}"#, "/boxes"), ("{}", "required"), ("2", "object")] {
        let refusal = answer(&chat, &second, Accept, content).await.unwrap_err();
        assert_eq!(refusal.code(), Code::InvalidArgument);
        assert_says(refusal.message(), &["content_json", problem]);
    }
    answer(&chat, &second, Accept, r#"{"boxes":2}"#).await.unwrap();
    assert_eq!(labels(&chat.turn(1).await.output), "2 to <SHOP>");
    assert!(!format!("{:?}", chat.events().await).contains(TOKEN));

    for (turn, action, output) in [(2, Decline, "decline"), (3, Cancel, "cancel")] {
        chat.send("!shop__ship {}").await;
        reply(&chat, "Where to?", Accept, OSLO).await;
        reply(&chat, "How many?", action, "").await;
        assert_eq!(chat.turn(turn).await.output, output);
    }

    chat.send("!shop__sign_in {}").await;
    assert_eq!(asked(&chat, "Sign in.").await.url, "https://shop.example/sign-in");
    reply(&chat, "Sign in.", Accept, "").await;
    assert_eq!(chat.turn(4).await.output, "accept");

    chat.send("!shop__ship {}").await;
    asked(&chat, "Where to?").await;
    assert_eq!(chat.interrupt().await.unwrap().stop_reason(), StopReason::Interrupted);
    assert_eq!(chat.get().await.pending_actions, []);
    assert_eq!(chat.ask("!shop__revision {}").await, revision);
    assert_eq!(shop.read("shipped").unwrap(), format!("{TOKEN};"));
}

async fn waiting_for_a_person_does_not_use_up_the_calls_time(revision: &str) {
    let (shop, stack, _) = start(revision).await;
    let command_timeout = Some(prost_types::Duration { seconds: 3, nanos: 0 });
    let limits = Some(Limits { command_timeout, ..Default::default() });
    stack.save_agent(Agent { limits, ..shop.agent() }).await;
    let chat = with_vault(&stack, "b").await;
    chat.send("!shop__quote {}").await;
    asked(&chat, "Where to?").await;
    tokio::time::sleep(Duration::from_millis(3_200)).await;
    reply(&chat, "Where to?", Accept, OSLO).await;
    assert_eq!(chat.turn(1).await.output, "5 to Oslo");
}

async fn a_server_in_the_sandbox_asks_during_a_cells_call(revision: &str) {
    let stack = Stack::start().await;
    let protocol_version = if revision == OLD { OLD } else { "" }.into();
    let shop = McpServer { protocol_version, ..server("shop", Transport::Command(SHOP.into())) };
    stack.save_agent(agent(vec![shop])).await;
    let chat = install_shop(stack.chat("a").create().await).await;
    chat.send(">>> print(tools.shop__revision(), tools.shop__ship())").await;
    reply(&chat, "Where to?", Accept, OSLO).await;
    reply(&chat, "How many?", Accept, r#"{"boxes":2}"#).await;
    assert_eq!(chat.turn(2).await.output, format!("{revision} 2 to Oslo"));
    assert_eq!(chat.download("shipped").await.unwrap(), b"Oslo;");
}

#[tokio::test]
async fn in_the_new_revision_a_question_survives_a_crash() {
    let (shop, mut stack, chat) = start(NEW).await;
    chat.send("!shop__ship {}").await;
    reply(&chat, "Where to?", Accept, OSLO).await;
    let question = asked(&chat, "How many?").await;
    stack.berth.restart().await;
    answer(&chat, &question, Accept, r#"{"boxes":2}"#).await.unwrap();
    assert_eq!(chat.turn(1).await.output, "2 to Oslo");
    assert_eq!(shop.read("shipped").unwrap(), "Oslo;");
}

#[tokio::test]
async fn in_an_old_revision_a_crash_ends_the_question_and_only_a_read_asks_again() {
    let (shop, mut stack, chat) = start(OLD).await;
    chat.send("!shop__ship {}").await;
    asked(&chat, "Where to?").await;
    stack.berth.restart().await;
    assert_says(&chat.turn(1).await.output, &["outcome is unknown"]);
    assert_eq!(shop.read("shipped"), None);

    chat.send("!shop__quote {}").await;
    let lost = asked(&chat, "Where to?").await;
    stack.berth.restart().await;
    let anew = async || Some(asked(&chat, "Where to?").await).filter(|it| *it != lost);
    answer(&chat, &eventually("a new question", anew).await, Accept, OSLO).await.unwrap();
    assert_eq!(chat.turn(2).await.output, "5 to Oslo");
}

#[tokio::test]
async fn calls_that_share_an_old_connection_each_get_an_answer() {
    let (_shop, _stack, chat) = start(OLD).await;
    chat.send("!shop__quote {}\n!shop__add {\"a\":1,\"b\":2}\n!shop__quote {}").await;
    // A question moves to another call if the one that showed it ends first.
    let all_answered = async || {
        let session = chat.get().await;
        for pending in &session.pending_actions {
            let Some(Action::Input(question)) = &pending.action else { continue };
            drop(answer(&chat, question, Accept, OSLO).await);
        }
        (chat.outcomes().await.len() == 3).then_some(())
    };
    eventually("three results", all_answered).await;
    assert_eq!(chat.turn(1).await.output.matches("5 to Oslo").count(), 2);

    chat.send("!shop__locked {}").await;
    reply(&chat, "Sign in.", Accept, "").await;
    assert_says(&chat.turn(2).await.output, &["Make the call again"]);
}

#[tokio::test]
async fn a_subagents_question_is_answered_at_its_parent_from_the_command_line() {
    let (_shop, stack, chat) = start(NEW).await;
    chat.send(r#"!spawn_agent {"prompt":"!shop__ship {}"}"#).await;
    let berth = |question: InputRequested, text: &str| {
        assert!(question.input_id.starts_with("t1-"), "{question:?}");
        let mut command = stack.berth.sibling();
        command.env("BERTH_SERVER", stack.berth.url());
        command.args(["answer", &chat.id, &question.input_id, text]);
        tokio::task::spawn_blocking(move || command.output().unwrap())
    };
    let waiting = berth(asked(&chat, "Where to?").await, "Oslo").await.unwrap();
    assert_eq!(waiting.status.code(), Some(4), "{waiting:?}");
    let shown = String::from_utf8(waiting.stderr).unwrap();
    assert_says(&shown, &["the MCP server shop asks", "How many?", "VALUE|decline|cancel"]);
    let done = berth(asked(&chat, "How many?").await, "2").await.unwrap();
    assert_says(&String::from_utf8(done.stdout).unwrap(), &["2 to Oslo"]);
}
