//! The README's grpcurl examples, run as written.

use berth_tests::model::{Model, Reply, Request};
use berth_tests::{Launch, isolated, repository, tool};

use crate::sessions::Stack;

fn model(request: &Request) -> Reply {
    match (request.last_result(), request.last_user_text()) {
        (Some(result), _) => Reply::text(result),
        (None, task) if task.starts_with("Write") => Reply::bash("echo 2 3 5 7 11 > primes.txt"),
        (None, _) => Reply::bash("echo sum=$(( $(tr ' ' + < primes.txt) ))"),
    }
}

#[tokio::test]
async fn each_grpcurl_example_works_though_both_services_are_killed_before_it() {
    let mut stack = Stack::of(Model::start(model).await, Launch::sandbox(), |launch| launch).await;
    let readme =
        std::fs::read_to_string(repository().join("README.md")).unwrap().replace("\\\n", "");
    let examples = Vec::from_iter(readme.lines().filter_map(|line| line.strip_prefix("grpcurl ")));
    let expected = [
        "berth.v1.SessionService",
        r#""success": true"#,
        "sum=28",
        "turnEnded",
        "SANDBOX_STATE_RUNNING",
        r#""stdout": "42\n""#,
    ];
    assert_eq!(examples.len(), expected.len());

    for (example, expected) in examples.into_iter().zip(expected) {
        stack.sandbox.restart().await;
        stack.berth.restart().await;
        let example = example
            .replace("127.0.0.1:7420", &stack.berth.address().to_string())
            .replace("127.0.0.1:7421", &stack.sandbox.address().to_string());
        let mut shell = tokio::process::Command::from(isolated("sh"));
        let output = shell
            .arg("-c")
            .arg(format!("\"$0\" {example}"))
            .arg(tool("grpcurl"))
            .output()
            .await
            .unwrap();
        assert!(
            String::from_utf8_lossy(&output.stdout).contains(expected),
            "{example}: {output:?}"
        );
    }
}
