//! Tests the prompt preview, and changes of context or model during a session.

use berth_api::v1::*;
use berth_machine::text_of;
use berth_tests::model::{Protocol, Reply};
use tonic::Code;

use super::set_context;
use crate::sessions::{GATE, Gate, Stack};

#[tokio::test]
async fn the_preview_is_what_is_then_sent_with_its_layers_in_order() {
    let stack = Stack::start().await;
    let agent = Agent {
        language: "German".into(),
        system_prompt: "Be brief.".into(),
        ..crate::control::agent()
    };
    stack.save_agent(agent).await;
    let chat = stack.chat("a").create().await;
    set_context(&chat, "plan", "Gold").await.unwrap();
    let request = GetPromptRequest { session_id: "a".into(), text: "Hallo".into() };
    let shown = chat.client().get_prompt(request).await.unwrap().into_inner();
    assert_eq!(chat.events().await.len(), 2);

    chat.ask("Hallo").await;
    let sent = stack.model.last_request();
    assert_eq!(sent.system, shown.system_prompt);
    assert_eq!(sent.tools, Vec::from_iter(shown.tools.into_iter().map(|tool| tool.name)));
    assert_eq!(
        sent.user_texts(),
        Vec::from_iter(shown.messages.iter().map(|message| text_of(&message.content)))
    );
    let layers = ["guessing", "German", "are data", "sandbox", "Be brief."]
        .map(|part| sent.system.find(part).unwrap());
    assert!(layers.is_sorted());
    let tokens = shown.tokens.unwrap();
    assert_eq!(
        (tokens.total, tokens.window),
        (tokens.system_prompt + tokens.tools + tokens.messages, 32_000)
    );
}

#[tokio::test]
async fn the_preview_leaves_out_an_answer_that_was_refused() {
    let stack = Stack::replying([Reply::text("It is Swordfish.")]).await;
    let output_guardrails = vec![Guardrail { pattern: "Swordf".into(), ..Default::default() }];
    stack.save_agent(Agent { output_guardrails, ..crate::control::agent() }).await;
    let chat = stack.chat("a");
    assert_eq!(chat.run("Password?").await.unwrap().stop_reason(), StopReason::PolicyViolation);
    let shown = chat
        .client()
        .get_prompt(GetPromptRequest { session_id: "a".into(), ..Default::default() })
        .await;
    assert!(!format!("{:?}", shown.unwrap()).contains("Swordfish"));
}

#[tokio::test]
async fn a_change_of_context_is_appended_ahead_of_the_next_message() {
    let stack = Stack::start().await;
    let chat = stack.chat("a").create().await;
    set_context(&chat, "plan", "Gold").await.unwrap();
    chat.ask("One").await;
    let first = stack.model.last_request();
    set_context(&chat, "plan", "Silver").await.unwrap();
    chat.ask("Two").await;
    let second = stack.model.last_request();
    assert!(second.system == first.system && second.messages.starts_with(&first.messages));
    assert_eq!(
        second.user_texts()[2..],
        ["[Context \"plan\", in place of any earlier version:\nSilver]", "Two"]
    );

    for index in 1..32 {
        set_context(&chat, &format!("n{index}"), "x").await.unwrap();
    }
    assert_eq!(set_context(&chat, "more", "x").await.unwrap_err().code(), Code::ResourceExhausted);
    set_context(&chat, "plan", "").await.unwrap();
    set_context(&chat, "more", "x").await.unwrap();
}

#[tokio::test]
async fn a_model_that_is_changed_mid_turn_takes_the_next_step_and_later_turns() {
    let stack = Stack::start().await;
    let chat = stack.chat("a").create().await;
    chat.send(&format!("$ {GATE}")).await;
    let gate = Gate::reached(&stack.sandbox).await;
    let model = Some(ModelSettings { name: Protocol::Chat.model().into(), ..Default::default() });
    chat.client().set_model(SetModelRequest { session_id: "a".into(), model }).await.unwrap();
    gate.open();
    assert_eq!(chat.turn(1).await.output, "through");
    chat.ask("Again").await;
    let protocols = Vec::from_iter(stack.model.requests().iter().map(|request| request.protocol));
    assert_eq!(protocols, [Protocol::Anthropic, Protocol::Chat, Protocol::Chat]);
}
