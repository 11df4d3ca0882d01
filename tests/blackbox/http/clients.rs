//! Runs programs that others wrote against the Connect edge.

use berth_tests::model::{Model, Reply};
use berth_tests::{Launch, isolated, repository, tool};
use reqwest::Method;
use serde_json::json;
use tokio::process::Command;

use super::{answer, request, rpc};
use crate::sessions::{Stack, create_key};

async fn succeed(command: &mut Command) {
    let output = command.env("PYTHONDONTWRITEBYTECODE", "1").output().await.unwrap();
    let [out, err] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    println!("{out}{err}");
    assert!(output.status.success());
}

#[tokio::test]
async fn the_official_python_client_runs_a_task_and_every_kind_of_stream() {
    let stack = Stack::start().await;
    let descriptors = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&descriptors, berth_api::FILE_DESCRIPTOR_SET).unwrap();
    let mut python = Command::from(isolated(tool("python")));
    python.arg(repository().join("tests/blackbox/http/connect_client.py"));
    let key = create_key(&stack.berth, "default", "run");
    succeed(python.args([stack.berth.url(), key]).arg(descriptors.path())).await;
}

/// The model only talks, the key turns the address guard on, and `fuzz_hooks.py` removes what could
/// name a host. So nothing that is generated makes a server connect anywhere.
#[tokio::test]
async fn schemathesis_finds_no_server_error_and_no_response_that_breaks_the_description() {
    let model = Model::start(|_| Reply::text("Done.")).await;
    let stack = Stack::of(model, Launch::sandbox(), |launch| launch).await;
    let berth = &stack.berth;
    let key = create_key(berth, "default", "admin");

    let (_, description) = answer(request(berth, Method::GET, "/openapi.json")).await;
    let task =
        &description["components"]["schemas"]["berth.v1.RunTaskRequest"]["properties"]["task"];
    assert!(task["description"].as_str().unwrap().len() > 10, "{task}");
    let methods = crate::sessions::methods(&berth.channel()).await;
    assert_eq!(description["paths"].as_object().unwrap().len(), methods.len());

    let folder = tempfile::tempdir().unwrap();
    let mut fuzzer = Command::from(isolated(tool("schemathesis")));
    fuzzer.current_dir(&folder).env("PINNED_URL", format!("http://{}/", berth.monitor_address()));
    fuzzer.env("SCHEMATHESIS_HOOKS", repository().join("tests/blackbox/http/fuzz_hooks.py"));
    fuzzer.args(["run", &format!("{}/openapi.json", berth.url())]);
    fuzzer.args(["--header", &format!("Authorization: Bearer {key}")]);
    fuzzer.args(["--checks=not_a_server_error,response_schema_conformance", "--phases=fuzzing"]);
    fuzzer.args(["--seed=1", "--max-examples=12", "--no-shrink", "--generation-database=none"]);
    fuzzer.args([
        "--suppress-health-check=all",
        "--request-timeout=60",
        "--warnings=off",
        "--no-color",
    ]);
    // It cannot write a stream's envelopes.
    let is_streaming = |it: &&prost_reflect::MethodDescriptor| {
        it.is_client_streaming() || it.is_server_streaming()
    };
    for method in methods.iter().filter(is_streaming) {
        fuzzer.arg(format!(
            "--exclude-operation-id={}_{}",
            method.parent_service().name(),
            method.name()
        ));
    }
    succeed(&mut fuzzer).await;

    let still_valid = rpc(berth, "SessionService/ListSessions").bearer_auth(key).json(&json!({}));
    assert_eq!(answer(still_valid).await.0, 200);
    let metrics = berth.metrics().await;
    let served = metrics
        .lines()
        .filter(|line| line.starts_with("berth_rpc_total") && line.contains("\"OK\""));
    let served = Vec::from_iter(served);
    assert!(served.len() >= 30, "few calls ever had a valid request: {served:#?}");
}
