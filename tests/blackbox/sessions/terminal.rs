//! Tests that the model gets output as a terminal would last show it.

use std::time::Duration;

use berth_api::v1::{Agent, Limits, Toolset};
use berth_shared::duration::to_proto;

use super::Stack;
use crate::secrets::{self, VALUE, labels};

/// Prints 4 MB, with a warning in the part that a sandbox does not keep.
const TRAIN: &str = r#"
for step in range(40_000):
    print(f"\r\x1b[32mstep {step}\x1b[0m", "=" * 80, end="")
    if step == 10_000:
        print("\r\x1b[Kloss is NaN")
print("\r\x1b[Ktrained", flush=True)
"#;

#[tokio::test]
async fn the_model_gets_rendered_output_and_a_cell_gets_exact_bytes() {
    let stack = Stack::start().await;
    let chat = stack.chat("a").create().await;
    let noisy = r"printf '\033[1ma\033[m\r\n1%%\r99%%\n'";
    assert_eq!(chat.ask(&format!("$ {noisy}; {noisy} >&2")).await, "a\n99%\n[stderr]\na\n99%");
    let cell = format!(">>> tools.bash(command=r\"{noisy}\")");
    assert_eq!(chat.ask(&cell).await, r"'\x1b[1ma\x1b[m\r\n1%\r99%\n'");
    let raised = chat.ask(r">>> print('1\r2'); raise ValueError('\x1b[31mred\x1b[0m')").await;
    assert!(raised.starts_with("2\n") && raised.ends_with("ValueError: red"), "{raised:?}");

    chat.upload("train.py", TRAIN.as_bytes()).await.unwrap();
    assert_eq!(chat.ask("$ python3 train.py").await, "loss is NaN\ntrained");
}

#[tokio::test]
async fn a_running_cells_output_is_rendered_and_shown_once() {
    let stack = Stack::start().await;
    let cell_yield_time = Some(to_proto(Duration::from_secs(1)));
    let agent = Agent {
        agent_id: "default".into(),
        toolset: Some(Toolset::default()),
        limits: Some(Limits { cell_yield_time, ..Default::default() }),
        skip_builtin_steering: true,
        ..Default::default()
    };
    stack.save_agent(agent).await;
    let chat = stack.chat("a").create().await;
    chat.upload("train.py", TRAIN.as_bytes()).await.unwrap();
    let blocked = "[time.sleep(0.02) for _ in iter(lambda: os.path.exists('go'), True)]";
    let cell = format!(">>> import os, time, train; {blocked}; print('ended')");
    let wait = r#"!python {"running_cell": "wait", "wait_ms": 60000}"#;
    let output = chat.ask(&format!("{cell}\n$ touch go\n{wait}")).await;
    for line in ["loss is NaN", "trained", "ended"] {
        assert_eq!(output.matches(line).count(), 1, "{output}");
    }
    assert!(!output.contains(['\r', '\x1b']) && output.len() < 8_000, "{output:?}");
}

#[tokio::test]
async fn a_secret_that_is_coloured_or_partly_overwritten_is_masked() {
    let stack = Stack::start().await;
    let chat = stack.chat("a");
    secrets::set(&chat, "v", "TOKEN", VALUE, true).await.unwrap();
    secrets::create(&chat, &["v"], None).await.unwrap();
    let print = r#"printf '%s\033[1m%s\n%s\r..\n' "${TOKEN:0:5}" "${TOKEN:5}" "$TOKEN""#;
    let redraws = r"yes '          ' | head -c 3000000 | tr '\n' '\r'";
    for command in [print.to_owned(), format!("{print}; {redraws}")] {
        assert_eq!(labels(&chat.ask(&format!("$ {command}")).await), "<TOKEN>\n..<cut-off>");
    }
}
