//! Tests that the scripted server rejects invalid requests, which the other tests rely on.

use berth_tests::model::{Model, Reply};
use serde_json::{Value, json};

/// A valid request of each protocol whose conversation has one signed reply, with one call.
fn valid(path: &str, signature: &str) -> Value {
    let user = json!({ "role": "user", "content": "Go" });
    let function = json!({ "name": "f", "arguments": "{}" });
    let (field, conversation) = match path {
        "messages" => (
            "messages",
            json!([
                user,
                { "role": "assistant", "content": [
                    { "type": "thinking", "thinking": "Hm", "signature": signature },
                    { "type": "text", "text": "Text" },
                    { "type": "tool_use", "id": "ID", "name": "f", "input": {} },
                ] },
                { "role": "user", "content": [
                    { "type": "tool_result", "tool_use_id": "ID", "content": "Result" },
                ] },
            ]),
        ),
        "responses" => (
            "input",
            json!([
                user,
                { "type": "reasoning", "summary": [{ "text": "Hm" }], "encrypted_content": signature },
                { "role": "assistant", "content": "Text" },
                { "type": "function_call", "call_id": "ID", "name": "f", "arguments": "{}" },
                { "type": "function_call_output", "call_id": "ID", "output": "Result" },
            ]),
        ),
        _ => (
            "messages",
            json!([
                user,
                {
                    "role": "assistant", "content": "Text",
                    "reasoning_details": [{ "text": "Hm", "signature": signature }],
                    "tool_calls": [{ "type": "function", "id": "ID", "function": function }],
                },
                { "role": "tool", "tool_call_id": "ID", "content": "Result" },
            ]),
        ),
    };
    json!({ "model": "m", "stream": true, "store": false, "max_tokens": 1, field: conversation })
}

/// The request with its conversation changed.
fn edited(request: &Value, edit: impl FnOnce(&mut Vec<Value>)) -> String {
    let mut request = request.clone();
    edit(request.as_object_mut().unwrap().values_mut().find_map(Value::as_array_mut).unwrap());
    request.to_string()
}

/// Adds the call and its result again, without the reasoning, which would be rejected first.
fn repeat_the_call(conversation: &mut Vec<Value>) {
    let mut again = conversation[conversation.len() - 2..].to_vec();
    again[0].as_object_mut().unwrap().remove("reasoning_details");
    if let Some(Value::Array(blocks)) = again[0].get_mut("content") {
        blocks.remove(0);
    }
    conversation.extend(again);
}

#[tokio::test]
async fn the_server_rejects_unpaired_calls_empty_blocks_bad_ids_and_a_changed_prefix() {
    berth_shared::install_crypto_provider();
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let model = Model::start(|_| Reply::reasoning("Hm").and_text("Text")).await;
    for path in ["messages", "responses", "chat/completions"] {
        let post = async |body: String| {
            let post = client.post(format!("http://{}/v1/{path}", model.address())).body(body);
            let post = post.bearer_auth(Model::KEY).header("anthropic-version", "2023-06-01");
            post.send().await.unwrap()
        };
        let first =
            post(edited(&valid(path, ""), |all| all.truncate(1))).await.text().await.unwrap();
        let request = valid(path, first.split('"').find(|s| s.starts_with("signed")).unwrap());
        let text = request.to_string();
        assert_eq!(post(text.clone()).await.status(), 200);

        let model_name = request["model"].to_string();
        let bound_to = if path == "responses" { &model_name } else { "\"Go\"" };
        let interruption = json!({ "role": "user", "content": "Stop" });
        for (body, reason) in [
            (edited(&request, |all| *all.last_mut().unwrap() = interruption), "have no results"),
            (edited(&request, |all| drop(all.pop())), "have no results"),
            (text.replacen("\"ID\"", "\"other\"", 1), "has no call before it"),
            (text.replace("\"Text\"", "\" \""), "is empty"),
            (text.replace("\"ID\"", "\"a.b:0\""), "bad call id"),
            (text.replace(bound_to, "\"Other\""), "bound to a different conversation"),
            (text.replace("\"Hm\"", "\"Ah\""), "bound to a different conversation"),
            (edited(&request, repeat_the_call), "is used twice"),
        ] {
            assert_eq!(post(body.clone()).await.status(), 400, "{body}");
            let rejections = model.take_rejections();
            assert!(rejections[0].contains(reason), "{rejections:?} for {body}");
        }
    }
}
