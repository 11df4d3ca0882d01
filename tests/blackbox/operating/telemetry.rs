//! Tests the logs, metrics and traces of one task.

use berth_tests::{Launch, Port, Service, eventually, repository};
use serde_json::Value;
use tonic::Request;

use super::collector::{Collector, attribute};
use crate::one_task::{CONFIDENTIAL, OneTask};

const TRACE: u128 = 0x0123_4567_89ab_cdef_0123_4567_89ab_cdef;
const CLIENT_SPAN: u64 = 0x1122_3344_5566_7788;

/// Runs a task as the session `watched`, from a client that traces and names its call.
async fn after_a_task(configure: impl Fn(Launch) -> Launch) -> (Service, Service) {
    let task = OneTask::new().await;
    let sandbox = configure(Launch::sandbox()).start().await;
    let berth = configure(Launch::orchestrator(&sandbox)).envs(task.variables()).start().await;

    let mut request = Request::new(task.request("watched"));
    let traceparent = format!("00-{TRACE:032x}-{CLIENT_SPAN:016x}-01");
    request.metadata_mut().insert("traceparent", traceparent.parse().unwrap());
    request.metadata_mut().insert("x-request-id", "call-1".parse().unwrap());
    let response = berth.sessions().run_task(request).await.unwrap();
    assert_eq!(response.metadata().get("x-request-id").unwrap(), "call-1");
    task.check(response.get_ref());
    (berth, sandbox)
}

fn assert_keeps_secrets(text: &str) {
    for secret in CONFIDENTIAL {
        assert!(!text.contains(secret), "{secret} is in {text}");
    }
}

#[tokio::test]
async fn json_logs_tie_both_services_to_the_request_and_contain_no_secrets() {
    let (mut berth, mut sandbox) = after_a_task(|launch| {
        launch.flag("log-format", "json").flag("log-level", "info,berth=debug")
    })
    .await;
    berth.terminate().await;
    sandbox.terminate().await;

    let line_of = |service: &Service, method: &str| {
        let logs = service.logs();
        assert_keeps_secrets(&logs);
        let lines: Vec<Value> = logs.lines().map(|l| serde_json::from_str(l).expect(l)).collect();
        let ended = |line: &Value| line["rpc.method"] == method && line["code"] == "OK";
        lines.into_iter().find(ended).unwrap_or_else(|| panic!("{method} is not in {logs}"))
    };
    let call = line_of(&berth, "berth.v1.SessionService/RunTask");
    assert_eq!([&call["request_id"], &call["session_id"]], ["call-1", "watched"]);

    let create = line_of(&sandbox, "berth.sandbox.v1.SandboxService/CreateSandbox");
    assert!(create["sandbox_id"].is_string(), "{create}");
    let same_request = format!("\"request_id\":{}", create["request_id"]);
    let logs = berth.logs();
    let cause = logs.lines().find(|line| line.contains(&same_request));
    assert!(cause.is_some_and(|line| line.contains("\"session_id\":\"watched\"")), "{create}");
}

#[tokio::test]
async fn metrics_count_the_task_and_each_is_in_the_manual() {
    let (berth, sandbox) = after_a_task(|launch| launch).await;
    let counted = "berth_rpc_total{method=\"berth.v1.SessionService/RunTask\",code=\"OK\"} 1";
    eventually(counted, async || berth.metrics().await.contains(counted).then_some(())).await;

    let page = berth.metrics().await + &sandbox.metrics().await;
    assert_keeps_secrets(&page);
    for series in [
        "berth_rpc_duration_seconds_bucket{method=\"berth.sandbox.v1.SandboxService/CreateSandbox\"",
        "berth_turns_total{",
    ] {
        assert!(page.contains(series), "{series} is not in {page}");
    }
    let manual =
        std::fs::read_to_string(repository().join("docs/operations/telemetry.md")).unwrap();
    for name in page.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
        assert!(manual.contains(&format!("`{name}`")), "docs/operations/telemetry.md lacks {name}");
    }
}

#[tokio::test]
async fn one_trace_leads_from_the_client_to_the_model_call_and_the_command() {
    let collector = Collector::start();
    let (mut berth, mut sandbox) = after_a_task(|launch| {
        launch.flag("otlp-endpoint", collector.url()).flag("log-level", "error")
    })
    .await;
    // A clean exit sends the last batch.
    berth.terminate().await;
    sandbox.terminate().await;

    let spans = collector.spans();
    assert_keeps_secrets(&format!("{spans:?}"));
    let names: Vec<_> = spans.iter().map(|(_, span)| &span.name).collect();
    let path_to = |service: &str, name: &str| {
        let wanted = spans.iter().find(|(by, span)| by == service && span.name.starts_with(name));
        let leaf = &wanted.unwrap_or_else(|| panic!("no span {name} in {names:?}")).1;
        let (mut span, mut path) = (leaf, vec![leaf.name.clone()]);
        while span.parent_span_id != CLIENT_SPAN.to_be_bytes() {
            let parent = spans.iter().find(|(_, other)| other.span_id == span.parent_span_id);
            span = &parent.unwrap_or_else(|| panic!("{path:?} does not reach the client")).1;
            path.insert(0, span.name.clone());
        }
        assert_eq!(leaf.trace_id, TRACE.to_be_bytes());
        (path, leaf.attributes.clone())
    };

    let (path, attributes) = path_to("berth", "chat ");
    assert_eq!(path[0], "berth.v1.SessionService/RunTask");
    assert_eq!(attribute(&attributes, "gen_ai.operation.name").as_deref(), Some("chat"));
    for key in ["request.model", "provider.name", "usage.input_tokens", "usage.output_tokens"] {
        assert!(attribute(&attributes, &format!("gen_ai.{key}")).is_some(), "no gen_ai.{key}");
    }
    let (path, _) = path_to("berth-sandbox", "berth.sandbox.v1.SandboxService/StreamExecution");
    assert!(path.contains(&"execute_tool python".to_owned()), "{path:?}");
}

#[tokio::test]
async fn a_collector_that_is_down_loses_only_the_traces() {
    let closed = Port::reserve();
    let url = format!("http://{}", closed.address());
    let (mut berth, _sandbox) = after_a_task(|launch| launch.flag("otlp-endpoint", &url)).await;
    assert!(berth.terminate().await.success());
}
