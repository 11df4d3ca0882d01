//! Tests providers' keys, addresses and configuration, prompt caching, and images.

use std::fs;

use berth_api::v1::{ModelSettings, RunTaskResponse, StopReason};
use berth_tests::model::{Message, Model, Protocol, Reply};
use berth_tests::{Launch, Port, Service, docker};
use serde_json::json;

use super::{events, named, output, run, run_by_each};

#[track_caller]
fn assert_advises(response: &RunTaskResponse, advice: &str) {
    assert_eq!(response.stop_reason(), StopReason::ModelError, "{response:?}");
    assert!(response.error.contains(advice), "{response:?}");
}

/// Everything that the orchestrator has stored or logged.
fn records(berth: &Service) -> String {
    let files = fs::read_dir(berth.data_dir()).unwrap().flatten();
    let contents = files.filter_map(|file| fs::read(file.path()).ok());
    berth.logs() + &String::from_utf8_lossy(&contents.flatten().collect::<Vec<_>>())
}

#[tokio::test]
async fn a_missing_or_wrong_key_says_what_to_do_and_the_session_works_once_it_is_fixed() {
    const WRONG: &str = "sk-wrong-8d2b61c0";
    let model = Model::start(|request| Reply::text(request.user_texts().len().to_string())).await;
    let launch = Launch::orchestrator_alone().model(&model);
    let mut berth = launch.env("ANTHROPIC_API_KEY", WRONG).env("OPENAI_API_KEY", "").start().await;
    let [anthropic, responses, chat] = run_by_each(&berth).await;
    // The server echoes the key.
    assert_advises(&anthropic, "[hidden]. Check that the key in ANTHROPIC_API_KEY");
    assert_advises(&responses, "No key was sent: set OPENAI_API_KEY");
    assert_advises(&chat, "No key was sent: set OPENAI_API_KEY");
    assert!(records(&berth).contains("[hidden]") && !records(&berth).contains(WRONG));

    berth.set_env("ANTHROPIC_API_KEY", format!("{}\r\n", Model::KEY));
    berth.set_env("OPENAI_API_KEY", Model::KEY);
    berth.restart().await;
    assert!(run_by_each(&berth).await.iter().all(|response| output(response) == "2"));
}

#[tokio::test]
async fn an_unreachable_model_reports_its_address_and_the_session_works_once_it_is_up() {
    let port = Port::reserve();
    let berth = Launch::orchestrator_alone().envs(Model::env_for(port.address())).start().await;
    for response in run_by_each(&berth).await {
        assert_advises(&response, &format!("cannot reach http://{}", port.address()));
        assert_advises(&response, "_BASE_URL");
    }
    let _model = Model::start_at(port.address(), |_| Reply::text("Here")).await;
    assert!(run_by_each(&berth).await.iter().all(|response| output(response) == "Here"));
}

#[tokio::test]
async fn a_redirect_is_not_followed() {
    let elsewhere = Model::replies([]).await;
    let location = format!("http://{}/v1/messages", elsewhere.address());
    let model = Model::replies([Reply::error(307, "Moved").header("location", location)]).await;
    let berth = Launch::orchestrator_alone().model(&model).start().await;
    assert_advises(&run(&berth, "s", named(""), "Go").await, "check ANTHROPIC_BASE_URL");
    assert!(elsewhere.requests().is_empty());
}

#[tokio::test]
async fn a_provider_in_the_config_file_gets_its_key_headers_and_quirks() {
    let model = Model::replies([Reply::text("Here")]).await;
    let file = tempfile::NamedTempFile::new().unwrap();
    let table = format!(
        r#"[providers.lab]
        protocol = "openai-chat"
        base_url = "http://{}/v1"
        api_key_env = "LAB_KEY"
        headers = {{ x-team = "blue" }}
        quirks = ["max-completion-tokens"]"#,
        model.address()
    );
    let launch = || Launch::orchestrator_alone().flag("config", file.path().display());
    fs::write(&file, &table).unwrap();
    let mut berth = launch().flag("model", "lab/org/name").start().await;
    assert_advises(&run(&berth, "s", named(""), "Go").await, "Set LAB_KEY");

    berth.set_env("LAB_KEY", Model::KEY);
    berth.restart().await;
    let extra_json = r#"{"seed":7}"#.into();
    let settings = ModelSettings { max_output_tokens: Some(9), extra_json, ..named("") };
    assert_eq!(output(&run(&berth, "s", settings, "Go").await), "Here");
    let request = model.last_request();
    let sent = ["model", "max_completion_tokens", "seed"].map(|field| &request.json[field]);
    assert_eq!(json!(sent), json!(["org/name", 9, 7]));
    assert_eq!(request.headers["x-team"], "blue");

    fs::write(&file, table.replace("api_key_env", "api_key")).unwrap();
    assert!(launch().refusal().await.contains("api_key_env"));
}

#[tokio::test]
async fn the_key_reaches_no_sandbox_event_or_log() {
    let model = Model::start(|request| match request.last_result() {
        None => Reply::bash("env; python3 -c 'import os; print(os.environ)'"),
        Some(result) => Reply::text(result),
    })
    .await;
    // Both services often start from one shell.
    let sandbox = Launch::sandbox().envs(model.env()).flag("log-level", "debug").start().await;
    let berth =
        Launch::orchestrator(&sandbox).model(&model).flag("log-level", "trace").start().await;
    assert!(output(&run(&berth, "s", named(""), "Go").await).contains("HOME="));

    let container = docker(&["inspect", &sandbox.containers()[0]]);
    let events = format!("{:?}", events(&berth, "s").await);
    for record in [container, events, records(&berth), sandbox.logs()] {
        assert!(!record.contains(Model::KEY));
    }
}

#[tokio::test]
async fn requests_are_marked_for_the_prompt_cache() {
    let step = || Reply::call("nothing", json!({}));
    let model = Model::replies([step(), step(), Reply::text("Done")]).await;
    run_by_each(&Launch::orchestrator_alone().model(&model).start().await).await;
    let by = |protocol| model.requests().into_iter().filter(move |r| r.protocol == protocol);

    let last = by(Protocol::Anthropic).next_back().unwrap();
    assert_eq!(last.json["system"][0]["cache_control"], json!({ "type": "ephemeral" }));
    let messages = last.json["messages"].as_array().unwrap().iter();
    let marked = messages.map(|message| message["content"][0]["cache_control"].is_object());
    assert_eq!(Vec::from_iter(marked), [false, false, true, false, true]);

    let keys = Vec::from_iter(by(Protocol::Responses).map(|r| r.json["prompt_cache_key"].clone()));
    assert!(keys[0].is_string() && keys == vec![keys[0].clone(); 3], "{keys:?}");
}

#[tokio::test]
async fn an_image_from_python_reaches_the_models_that_accept_it() {
    const PIXEL: &str = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg==";
    let code = format!(
        "import base64\nclass Plot:\n    def _repr_png_(self): return base64.b64decode('{PIXEL}')\nPlot()"
    );
    let model =
        Model::start(move |request| match (request.new_messages().last(), request.last_result()) {
            (Some(Message::Image(base64)), _) => Reply::text(base64),
            (_, Some(result)) => Reply::text(result),
            (_, None) => Reply::python(&code),
        })
        .await;
    let sandbox = Launch::sandbox().start().await;
    let berth = Launch::orchestrator(&sandbox).model(&model).start().await;
    let [anthropic, responses, chat] = run_by_each(&berth).await;
    assert!(output(&chat).contains("this model does not take images"), "{chat:?}");

    let vision = ModelSettings { accepts_images: Some(true), ..named(Protocol::Chat.model()) };
    for response in [anthropic, responses, run(&berth, "vision", vision, "Go").await] {
        assert_eq!(output(&response), PIXEL);
    }
}
