//! Tests that no history wedges a session, in each protocol.

use base64::prelude::{BASE64_STANDARD, Engine};
use berth_api::v1::event::Kind;
use berth_api::v1::{
    Attachment, ClientTool, ModelSettings, Repair, RunTaskRequest, RunTaskResponse, StopReason,
    TurnOptions,
};
use berth_tests::model::{Message, Model, Protocol, Reply, Request, Stop};
use berth_tests::{Launch, Service};
use serde_json::json;

use super::{events, named, output, session_of};

async fn start(script: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> (Model, Service) {
    let model = Model::start(script).await;
    let berth = Launch::orchestrator_alone().model(&model).start().await;
    (model, berth)
}

fn task(protocol: Protocol, task: &str, images: &[Vec<u8>]) -> RunTaskRequest {
    let attach = |(number, data): (usize, &Vec<u8>)| Attachment {
        name: format!("{number}.png"),
        data: data.clone().into(),
    };
    RunTaskRequest {
        session_id: session_of(protocol),
        task: task.into(),
        attachments: images.iter().enumerate().map(attach).collect(),
        model: Some(ModelSettings { accepts_images: Some(true), ..named(protocol.model()) }),
        ..Default::default()
    }
}

async fn run(berth: &Service, request: RunTaskRequest) -> RunTaskResponse {
    berth.sessions().run_task(request).await.unwrap().into_inner()
}

async fn repairs(berth: &Service, protocol: Protocol) -> Vec<Repair> {
    let all = events(berth, &session_of(protocol)).await.into_iter();
    let repairs = all.filter_map(|event| match event {
        Kind::RequestRepaired(repaired) => Some(repaired.repair()),
        _ => None,
    });
    repairs.collect()
}

/// The start of a PNG, which is all that Berth reads.
fn png(width: u32) -> Vec<u8> {
    [&b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"[..], &width.to_be_bytes(), &[0, 0, 0, 1], &[0; 9]].concat()
}

fn widths(request: &Request) -> Vec<u32> {
    let widths = request.messages.iter().filter_map(|message| {
        let Message::Image(base64) = message else { return None };
        Some(u32::from_be_bytes(
            BASE64_STANDARD.decode(base64).unwrap()[16..20].try_into().unwrap(),
        ))
    });
    widths.collect()
}

fn thoughtful() -> Reply {
    Reply::reasoning("Hm").and_text("Fine.")
}

#[tokio::test]
async fn a_bad_image_costs_only_itself_whether_or_not_it_is_named() {
    let (model, mut berth) = start(|request| {
        let bad = request.rejection_of(&BASE64_STANDARD.encode(png(13)));
        let worse = widths(request).contains(&17).then(|| Reply::error(422, "Computer says no"));
        bad.or(worse).unwrap_or_else(thoughtful)
    })
    .await;
    for protocol in Protocol::ALL {
        output(&run(&berth, task(protocol, "One", &[png(1)])).await);
        output(&run(&berth, task(protocol, "Two", &[png(13), png(2)])).await);
        assert_eq!(repairs(&berth, protocol).await, [Repair::Named]);
        output(&run(&berth, task(protocol, "Three", &[png(17), png(3)])).await);
    }
    berth.restart().await;
    for protocol in Protocol::ALL {
        let sent = model.requests().len();
        output(&run(&berth, task(protocol, "Four", &[])).await);
        assert_eq!(
            (widths(&model.last_request()), model.requests().len()),
            (vec![1, 2, 3], sent + 1)
        );
        assert!(model.last_request().user_texts().concat().contains("provider rejected it"));
    }
}

#[tokio::test]
async fn the_newest_image_is_always_shown_and_the_prefix_seldom_changes() {
    let (model, berth) = start(|_| thoughtful()).await;
    for width in 2_001..2_026 {
        output(&run(&berth, task(Protocol::Anthropic, "Look", &[png(width)])).await);
        let shown = widths(&model.last_request());
        assert!(shown.len() <= 20 && shown.last() == Some(&width), "{shown:?}");
    }
    let requests = model.requests();
    let breaks =
        requests.windows(2).filter(|pair| !pair[1].messages.starts_with(&pair[0].messages));
    assert_eq!((requests.len(), breaks.count()), (25, 1));
}

#[tokio::test]
async fn a_bad_setting_fails_at_once_and_no_error_costs_the_history() {
    let (model, berth) = start(|request| match request.json["temperature"].as_f64() {
        Some(2.0) => Reply::error(400, "temperature: must be at most 1"),
        Some(_) if !request.user_texts().concat().contains("<transcript>") => {
            Reply::error(400, "No")
        }
        _ => thoughtful(),
    })
    .await;
    for protocol in Protocol::ALL {
        let heated = async |temperature| {
            let mut request = task(protocol, "More", &[]);
            request.model.as_mut().unwrap().temperature = Some(temperature);
            assert_eq!(run(&berth, request).await.stop_reason(), StopReason::ModelError);
        };
        output(&run(&berth, task(protocol, "The code is 7431", &[png(1)])).await);
        let sent = model.requests().len();
        heated(2.0).await;
        assert_eq!(model.requests().len(), sent + 1);
        let before = model.last_request();
        heated(1.0).await;
        assert!(repairs(&berth, protocol).await.ends_with(&[Repair::FullSummary, Repair::Undone]));
        output(&run(&berth, task(protocol, "Well?", &[])).await);
        assert!(model.last_request().messages.starts_with(&before.messages));
    }
}

#[tokio::test]
async fn an_overflow_in_new_words_leads_to_a_summary() {
    let (model, berth) = start(|request| match request.json.to_string().len() {
        20_000.. => Reply::error(400, "That is rather a lot"),
        _ if request.last_user_text().contains("<transcript>") => Reply::text("A story."),
        _ => Reply::text("word ".repeat(1_500)),
    })
    .await;
    for protocol in Protocol::ALL {
        for _ in 0..4 {
            output(&run(&berth, task(protocol, "More", &[])).await);
        }
        assert_eq!(repairs(&berth, protocol).await.last(), Some(&Repair::Summary));
        assert!(model.last_request().user_texts()[0].contains("A story."));
    }
}

#[tokio::test]
async fn a_refusal_or_a_filter_fails_only_its_own_turn() {
    let (model, berth) = start(|request| match request.user_texts().concat() {
        said if said.contains("wicked") => Reply::text("No").stop(Stop::Refusal),
        said if said.contains("rude") => {
            Reply::error(400, "Blocked by our content management policy")
        }
        _ => thoughtful(),
    })
    .await;
    for protocol in Protocol::ALL {
        for request in ["wicked", "rude"] {
            let refused = run(&berth, task(protocol, request, &[])).await;
            assert_eq!(refused.stop_reason(), StopReason::Refusal);
            output(&run(&berth, task(protocol, "Hello", &[])).await);
        }
        assert_eq!(model.last_request().step(), 1);
    }
}

#[tokio::test]
async fn a_tool_that_the_provider_rejects_costs_only_itself() {
    let (model, berth) = start(|request| {
        let tools = Request { json: json!({ "tools": request.json["tools"] }), ..request.clone() };
        let rejected = [r#""items":["#, r#""format":"#, "hopeless"];
        rejected.iter().find_map(|text| tools.rejection_of(text)).unwrap_or_else(thoughtful)
    })
    .await;
    let tool = |name: &str, argument| ClientTool {
        name: name.into(),
        description: "Does.".into(),
        input_schema_json: json!({
            "$schema": "http://json-schema.org/draft-07/schema#",
            "type": "object",
            "properties": { "a": argument },
        })
        .to_string(),
    };
    let client_tools = vec![
        tool("tuple", json!({ "type": "array", "items": [{ "type": "number" }] })),
        tool("formatted", json!({ "type": "string", "format": "uri" })),
        tool("hopeless", json!({})),
    ];
    let options = Some(TurnOptions { client_tools, ..Default::default() });
    for protocol in Protocol::ALL {
        for _ in 0..2 {
            let request = RunTaskRequest { options: options.clone(), ..task(protocol, "Hi", &[]) };
            output(&run(&berth, request).await);
        }
        let tools = &model.last_request().tools;
        assert!(tools.ends_with(&["tuple".into(), "formatted".into()]), "{tools:?}");
        assert_eq!(repairs(&berth, protocol).await, [Repair::Named; 3]);
    }
}
