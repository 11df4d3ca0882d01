//! Tests that the examples in `docs/guides/sandbox.md` run as written.

use berth_tests::{isolated, run, tool};

use super::*;

#[tokio::test]
async fn the_examples_run_in_order() {
    let blocks = include_str!("../../../docs/guides/sandbox.md").split("```sh\n").skip(1);
    let script: String = blocks.map(|block| block.split("```").next().unwrap()).collect();
    let service = Launch::sandbox().start().await;
    let mut bash = isolated("bash");
    bash.env("BERTH_SANDBOX_ADDRESS", service.address().to_string())
        .env("GRPCURL", tool("grpcurl"));
    let printed =
        run(bash.arg("-ec").arg(format!("grpcurl() {{ \"$GRPCURL\" \"$@\"; }}\n{script}")));
    for expected in [
        r#""/workspace/app test\n""#,
        r#""me: 0\n""#,
        r#""offset": "2""#,
        r#""result": "42""#,
        r#""name": "get-price""#,
        r#""result": "100""#,
        r#""line": "goodbye""#,
    ] {
        assert!(printed.contains(expected), "no {expected} in {printed}");
    }
}
