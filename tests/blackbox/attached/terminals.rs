//! Tests a person's terminal, and the one that the model can ask for.

use berth_api::sandbox::v1::TerminalSize;
use berth_api::v1::event::Kind;
use berth_api::v1::*;
use berth_tests::{WAIT_TIMEOUT, eventually, isolated, reason, run, tool};
use serde_json::{Value, json};

use super::{Terminal, named};
use crate::secrets;
use crate::sessions::{Stack, create_key, revoke};

#[tokio::test]
async fn a_terminal_resizes_interrupts_and_resumes_with_nothing_missed_or_typed_twice() {
    let mut stack = Stack::start().await;
    let chat = stack.chat("a").create().await;
    let mut terminal = Terminal::attach(&chat, named("t", "")).await.unwrap();
    terminal.types("echo $TERM $(stty size) ${PAGER-none} $(tput colors) $(id -un)\r");
    terminal.shows("xterm-256color 24 80 none 256 user").await;
    let size = Some(TerminalSize { rows: 50, columns: 132 });
    terminal.send(AttachTerminalRequest { size, ..Default::default() });
    terminal.types("sh -c 'stty size; exec sleep 1000'\r");
    terminal.shows("50 132").await;
    terminal.types("\x03");
    terminal.shows("^C").await;
    terminal.types("echo status $?\r");
    terminal.shows("status 130").await;

    let run_id = terminal.run_id.clone();
    let resume = |output_offset, input: &str| AttachTerminalRequest {
        run_id: run_id.clone(),
        output_offset,
        writer_id: "w".into(),
        input: input.to_owned().into(),
        ..named("t", "")
    };
    let typed = "n=$((n + 1)); echo count $n\r";
    let mut before = Terminal::attach(&chat, resume(0, typed)).await.unwrap();
    before.shows("count 1").await;
    stack.berth.kill();
    stack.sandbox.restart().await;
    stack.berth.restart().await;
    let chat = stack.chat("a");
    let again = resume(before.offset, &format!("{typed}exit $((n + 6))\r"));
    let mut after = Terminal::attach(&chat, again).await.unwrap();
    assert_eq!(after.end().await.unwrap(), 7);

    // A client that missed the end still learns of it, and sees all that the others saw.
    let mut late = Terminal::attach(&chat, resume(0, "")).await.unwrap();
    assert_eq!(late.end().await.unwrap(), 7);
    assert_eq!(late.text(), before.text() + &after.text());
    let other = AttachTerminalRequest { run_id: "other".into(), ..named("t", "") };
    assert_eq!(reason(Terminal::attach(&chat, other).await.map(drop)), "TERMINAL_GONE");

    let request = json!({ "session_id": "a", "command": "read x; exit $x", "input": "NDIK" });
    let address = stack.berth.address().to_string();
    let call = [&*address, "berth.v1.WorkspaceService/AttachTerminal"];
    let mut grpcurl = isolated(tool("grpcurl"));
    let printed = run(grpcurl.args(["-plaintext", "-d", &request.to_string()]).args(call));
    assert!(printed.contains(r#""exitCode": 42"#), "{printed}");
}

#[tokio::test]
async fn an_attached_terminal_is_saved_and_not_parked_and_holds_up_no_turn() {
    let stack =
        Stack::with(|it| it.flag("idle-timeout", "1s").flag("sweep-interval", "200ms")).await;
    let chat = stack.chat("a").create().await;
    let mut terminal = Terminal::attach(&chat, named("t", "")).await.unwrap();
    terminal.types("echo typed >file; echo done $?\r");
    terminal.shows("done 0").await;
    let saved =
        |kind| matches!(kind, Kind::CheckpointFinished(it) if it.size_bytes > 0).then_some(());
    chat.until("a checkpoint with no turn", saved).await;
    let parking = |kind| matches!(kind, Kind::SandboxParking(_)).then_some(());
    assert!(chat.logged(parking).await.is_empty());
    assert_eq!(reason(chat.archive().await), "SESSION_BUSY");

    // Nobody reads this output.
    terminal.types("touch flooding; yes\r");
    let command = "$ until [ -e flooding ]; do sleep 0.01; done; cat file";
    assert_eq!(chat.ask(command).await, "typed");

    let list = ListTerminalsRequest { session_id: "a".into(), ..Default::default() };
    let list = async || chat.workspace().list_terminals(list.clone()).await.unwrap().into_inner();
    assert_eq!(list().await.terminals[0].attachments, 1);
    drop(terminal);
    eventually("the sandbox to be parked", async || {
        (!chat.get().await.sandbox.unwrap().running).then_some(())
    })
    .await;
    assert_eq!(list().await.terminals, []);
    assert!(!chat.get().await.sandbox.unwrap().running);
}

#[tokio::test]
async fn a_terminal_masks_secrets_can_be_closed_and_ends_with_its_key() {
    let stack = Stack::with(|it| it.flag("vault-key", secrets::key(1))).await;
    secrets::set(&stack.chat("a"), "v", "TOKEN", "correct-horse", true).await.unwrap();
    secrets::create(&stack.chat("a"), &["v"], None).await.unwrap();
    let key = create_key(&stack.berth, "default", "run");
    let chat = stack.chat("a").with_key(&key);

    let command = "setsid sleep 1000 & echo \"<$TOKEN>\"; printf 'correct-'; wait";
    let mut terminal = Terminal::attach(&chat, named("t", command)).await.unwrap();
    terminal.shows("<*************>\r\ncorrect-").await;
    let close = CloseTerminalRequest { session_id: "a".into(), terminal_id: "t".into() };
    chat.workspace().close_terminal(close.clone()).await.unwrap();
    assert_eq!(terminal.end().await.unwrap(), 137);
    assert_eq!(reason(chat.workspace().close_terminal(close).await), "TERMINAL_GONE");

    let mut terminal = Terminal::attach(&chat, named("t", "pgrep -c sleep; cat")).await.unwrap();
    terminal.shows("\n").await;
    assert_eq!(terminal.text(), "0\r\n");
    let _unread = Terminal::attach(&chat, named("flood", "yes")).await.unwrap();
    let admin = stack.chat("a").with_key(&create_key(&stack.berth, "default", "admin"));
    revoke(&stack.berth, &key);
    assert_eq!(reason(terminal.end().await), "API_KEY_REQUIRED");
    eventually("the holds to end", async || admin.archive().await.ok()).await;
}

#[tokio::test]
async fn the_model_can_ask_for_a_terminal_and_type_into_it() {
    let stack = Stack::start().await;
    let chat = stack.chat("a");
    let bash = async |arguments: Value| chat.ask(&format!("!bash {arguments}")).await;
    let wait_ms = WAIT_TIMEOUT.as_millis() as u64;
    let facts = "tput setaf 1; echo $TERM $(stty size </dev/tty) >&2; exit 3";
    let output = bash(json!({ "command": facts, "tty": true, "wait_ms": wait_ms })).await;
    assert!(output.starts_with("xterm-256color 40 120\n") && output.contains('3'), "{output}");

    let asks = "read -r name </dev/tty; echo got $name; wc -l";
    let started = bash(json!({ "command": asks, "tty": true, "wait_ms": 1 })).await;
    let job: i32 = started.split("as job ").nth(1).unwrap()[..1].parse().unwrap();
    let close =
        json!({ "job": job, "action": "close_input", "command": "Ada\nb\nc", "wait_ms": wait_ms });
    let output = bash(close).await;
    assert!(output.contains("got Ada\n") && output.contains("2\n[Job"), "{output}");
    assert!(output.ends_with("exit code 0.]"), "{output}");
}
