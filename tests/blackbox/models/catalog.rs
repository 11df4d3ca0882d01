//! Tests the catalog of models: the table, what servers say, the config file and `berth models`.

use std::net::SocketAddr;
use std::process::Command;
use std::sync::Arc;

use axum::http::{HeaderMap, Method, StatusCode, Uri};
use berth_api::v1::model_service_client::ModelServiceClient;
use berth_api::v1::*;
use berth_tests::model::{Model, Reply, local_model};
use berth_tests::{Launch, Port, Process, Service, binary, eventually, isolated, tool};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tempfile::NamedTempFile;
use tokio::net::TcpListener;

use super::{named, output, run};

/// Each request's method, path and `authorization` header.
type Seen = Arc<Mutex<Vec<String>>>;

/// A server that answers by `routes`, which is also given the earlier requests. It never answers if
/// that returns `null`.
async fn server(routes: fn(&str, &[String]) -> Option<Value>) -> (SocketAddr, Seen) {
    let seen = Seen::default();
    let log = seen.clone();
    let handle = async move |method: Method, uri: Uri, headers: HeaderMap| {
        let route = format!("{method} {}", uri.path());
        let answer = routes(&route, &log.lock());
        let key = headers.get("authorization").map_or("", |key| key.to_str().unwrap());
        log.lock().push(format!("{route} {key}").trim().into());
        match answer {
            Some(Value::Null) => std::future::pending().await,
            Some(Value::String(stream)) => Ok(([("content-type", "text/event-stream")], stream)),
            Some(body) => Ok(([("content-type", "application/json")], body.to_string())),
            None => Err(StatusCode::NOT_FOUND),
        }
    };
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(handle)).into_future());
    (address, seen)
}

fn chat_reply() -> Value {
    let chunk = json!({ "choices": [{ "delta": { "content": "Here" }, "finish_reason": "stop" }] });
    format!("data: {chunk}\n\ndata: [DONE]\n\n").into()
}

async fn berth_at(address: SocketAddr) -> Service {
    Launch::orchestrator_alone().envs(Model::env_for(address)).start().await
}

async fn facts(berth: &Service, name: &str) -> ModelFacts {
    let request = GetModelRequest { name: name.into() };
    let response = ModelServiceClient::new(berth.channel()).get_model(request).await;
    response.unwrap().into_inner().model.unwrap().facts.unwrap()
}

/// What a command prints, with single spaces.
fn cli(berth: &Service, arguments: &[&str]) -> String {
    let mut command: Command = isolated(binary("berth"));
    let output = command.args(arguments).env("BERTH_SERVER", berth.url()).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    Vec::from_iter(text.split(' ').filter(|word| !word.is_empty())).join(" ")
}

#[tokio::test(flavor = "multi_thread")]
async fn a_listed_model_needs_no_settings_and_an_unknown_one_has_no_cost() {
    let model = Model::start(|_| Reply::text("Here").usage(1_000, 100, 10_000)).await;
    let launch = Launch::orchestrator_alone().model(&model);
    let berth = launch.flag("model", "openai/gpt-6.2-sol").start().await;
    let usage = run(&berth, "s", named(""), "Go").await.usage.unwrap();
    assert!((usage.cost - 0.004).abs() < 1e-9 && usage.unpriced_tokens == 0, "{usage:?}");
    let request = GetPromptRequest { session_id: "s".into(), text: "More".into() };
    let prompt = berth.sessions().get_prompt(request).await.unwrap().into_inner();
    assert_eq!(prompt.tokens.unwrap().window, 922_000);

    output(&run(&berth, "t", named("anthropic/claude-3-haiku-20240307"), "Go").await);
    assert_eq!(model.last_request().json["max_tokens"], 4_096);

    let usage = run(&berth, "s", named("openai-chat/gpt-oss-120b"), "Go").await.usage.unwrap();
    assert_eq!((usage.cost, usage.unpriced_tokens), (0.0, 11_100));
    let shown = cli(&berth, &["sessions", "show", "s"]);
    assert!(shown.contains("costing 0.0040 and 11100 tokens of unknown price"), "{shown}");

    let shown = cli(&berth, &["models"]);
    for line in [
        &format!("openai ready http://{}/v1/responses, with ", model.address()),
        "bedrock incomplete needs AWS_REGION",
        "window 922000 tokens the table of 20",
        "over 272000 in 4 in, 15 out, 0.2 cache read, 5 cache write",
    ] {
        assert!(shown.contains(line), "{shown}");
    }
    assert!(cli(&berth, &["models", "openai-chat/local"]).contains("price of 1M tokens unknown"));
    assert!(cli(&berth, &["models", "gpt-4o"]).contains("must be PROVIDER/MODEL"));
    let shown: Value = serde_json::from_str(&cli(&berth, &["models", "--json"])).unwrap();
    assert_eq!(shown["model"]["facts"]["context_window"], 922_000);
}

#[tokio::test]
async fn the_config_file_overrides_the_table_and_a_stored_session_follows_it() {
    let model = Model::start(|_| Reply::text("Here").usage(1_000_000, 0, 0)).await;
    let file = NamedTempFile::new().unwrap();
    let launch =
        || Launch::orchestrator_alone().model(&model).flag("config", file.path().display());
    let mut berth = launch().start().await;
    assert_eq!(run(&berth, "s", named("openai/prod"), "Go").await.usage.unwrap().cost, 0.0);

    let table = "[models.\"openai/prod\"]\nsame_as = \"gpt-4o\"\ncontext_window = 9_000_000\n\
                 prices = { input = 7, output = 1 }";
    std::fs::write(&file, table).unwrap();
    berth.restart().await;
    assert_eq!(run(&berth, "s", named("openai/prod"), "Go").await.usage.unwrap().cost, 7.0);
    assert_eq!(facts(&berth, "openai/prod").await.max_output_tokens, Some(16_384));

    for (good, bad, complaint) in [
        ("gpt-4o", "gpt-4oh", "same_as: the built-in table has no model \"gpt-4oh\""),
        ("input = 7", "input = -7", "models.\"openai/prod\".prices: must be from 0"),
        ("openai/", "nobody/", "must be PROVIDER/MODEL"),
        ("context_window", "context_widow", "context_window"),
    ] {
        std::fs::write(&file, table.replace(good, bad)).unwrap();
        let refusal = launch().refusal().await;
        assert!(refusal.contains(complaint), "{refusal}");
    }
}

#[tokio::test]
async fn anthropic_and_vllm_are_asked_once_and_only_with_gets() {
    let (address, seen) = server(|route, _| match route {
        "GET /v1/models/claude-next" => Some(json!({ "max_input_tokens": 2_000_000 })),
        "GET /v1/models" => Some(json!({ "data": [{ "id": "gpt-4o", "max_model_len": 8_192 }] })),
        _ => None,
    })
    .await;
    let berth = berth_at(address).await;
    let burst = (0..20).map(|_| facts(&berth, "openai-chat/gpt-4o"));
    for facts in futures::future::join_all(burst).await {
        assert_eq!((facts.context_window, facts.prices), (Some(8_192), None));
    }
    let mut asked = std::mem::take(&mut *seen.lock());
    asked.sort();
    let routes = ["/api/ps", "/props", "/v1/models"];
    assert_eq!(asked, routes.map(|path| format!("GET {path} Bearer {}", Model::KEY)));

    assert_eq!(facts(&berth, "anthropic/claude-next").await.context_window, Some(2_000_000));
    facts(&berth, "anthropic/../files?a#b").await;
    assert!(seen.lock().contains(&"GET /v1/models/..%2Ffiles%3Fa%23b".into()), "{seen:?}");
}

#[tokio::test]
async fn ollama_loads_its_model_first_and_is_sent_nothing_that_it_would_cut() {
    let (address, seen) = server(|route, earlier| {
        let is_loaded = earlier.iter().any(|it| it.starts_with("POST /api/generate"));
        let loaded = is_loaded.then(|| json!({ "name": "qwen3:latest", "context_length": 20_000 }));
        let info = json!({ "general.architecture": "qwen3", "qwen3.context_length": 262_144 });
        match route {
            "GET /api/ps" => Some(json!({ "models": Vec::from_iter(loaded) })),
            "POST /api/show" => Some(json!({ "model_info": info })),
            "POST /api/generate" => Some(json!({ "done": true })),
            "POST /v1/chat/completions" => Some(chat_reply()),
            _ => None,
        }
    })
    .await;
    let berth = berth_at(address).await;
    assert_eq!(facts(&berth, "openai-chat/qwen3").await.context_window, None);
    let response = run(&berth, "long", named("openai-chat/qwen3"), &"word ".repeat(14_000)).await;
    assert!(response.error.contains("and the model 20000"), "{response:?}");
    assert!(!seen.lock().iter().any(|it| it.contains("completions")));
    assert_eq!(output(&run(&berth, "short", named("openai-chat/qwen3"), "Go").await), "Here");
}

#[tokio::test]
async fn a_server_that_ignores_questions_still_runs_the_turn() {
    let (address, _) =
        server(|route, _| Some(if route.starts_with("GET") { Value::Null } else { chat_reply() }))
            .await;
    let berth = berth_at(address).await;
    assert_eq!(output(&run(&berth, "s", named("openai-chat/m"), "Go").await), "Here");
}

#[tokio::test]
async fn an_interrupt_does_not_wait_for_a_model_to_load() {
    let (address, seen) = server(|route, _| match route {
        "GET /api/ps" | "POST /api/show" => Some(json!({ "models": [] })),
        _ => route.starts_with("POST").then_some(Value::Null),
    })
    .await;
    let berth = berth_at(address).await;
    let interrupt = async {
        let is_loading =
            async || seen.lock().iter().any(|it| it.contains("generate")).then_some(());
        eventually("the model to start loading", is_loading).await;
        let request = InterruptRequest { session_id: "s".into(), ..Default::default() };
        let mut sessions = berth.sessions();
        // Half of the time that loading may take.
        let limit = std::time::Duration::from_secs(30);
        tokio::time::timeout(limit, sessions.interrupt(request)).await.unwrap().unwrap();
    };
    let (response, ()) = tokio::join!(run(&berth, "s", named("openai-chat/m"), "Go"), interrupt);
    assert_eq!(response.stop_reason(), StopReason::Interrupted);
}

#[tokio::test]
async fn a_real_llama_cpp_gives_the_window_of_one_slot() {
    let port = Port::reserve();
    let mut command = isolated(tool("llama-server"));
    command.arg("--model").arg(local_model()).args(["--port", &port.number().to_string()]);
    command
        .args("--host 127.0.0.1 --ctx-size 4096 --parallel 2 --threads 1 --no-warmup".split(' '));
    // This template has no place for tools.
    command.args([
        "--jinja",
        "--chat-template",
        "{% for m in messages %}{{ m.content }}{% endfor %}",
    ]);
    let llama = Process::spawn(&mut command);
    let berth = berth_at(port.address()).await;
    llama.wait_for_log("server is listening").await;
    for name in ["openai-chat/gpt-4o", "anthropic/local"] {
        let facts = facts(&berth, name).await;
        assert_eq!((facts.context_window, facts.prices), (Some(2_048), None), "{name}");
        assert_eq!((facts.accepts_images, facts.accepts_tools), (Some(false), Some(false)));
    }
}
