//! Tests MCP servers that run in the sandbox.

use berth_api::v1::ToolOutcome;
use berth_api::v1::event::Kind;
use berth_api::v1::mcp_server::Transport;
use berth_tests::{docker, eventually, isolated, repository, run, tool};
use tempfile::NamedTempFile;

use super::{
    OLD, agent, assert_adds_side_by_side, assert_image_fits, assert_says, failure, listings,
    padded_pixel, server,
};
use crate::secrets::{self, VALUE, labels};
use crate::sessions::{Chat, Stack};

pub(super) const SHOP: &str = "echo Starting; test -d /tmp/shop || (mkdir /tmp/shop; tar xf shop.tar -C /tmp/shop); \
    exec python3 /tmp/shop/server.py";
const COUNT_SERVERS: &str = r"$ grep -lsx '/tmp/shop/serve[r].py' -z /proc/*/cmdline | wc -l";

async fn with_shop(stack: &Stack) -> Chat {
    stack.save_agent(agent(vec![server("shop", Transport::Command(SHOP.into()))])).await;
    install_shop(stack.chat("a").create().await).await
}

/// The tools' Python must be of the same minor version as the image's.
pub(super) async fn install_shop(chat: Chat) -> Chat {
    let archive = NamedTempFile::new().unwrap();
    let script = repository().join("tests/blackbox/sources/server.py");
    run(isolated(tool("python")).arg(script).arg("--pack").arg(archive.path()));
    chat.upload("shop.tar", &std::fs::read(archive).unwrap()).await.unwrap();
    assert_eq!(chat.ask("!shop__count {}").await, "1", "{:?}", listings(&chat).await);
    chat
}

#[tokio::test]
async fn a_server_runs_in_the_sandbox_and_is_started_again_when_it_fails() {
    let stack = Stack::start().await;
    let chat = with_shop(&stack).await;
    assert_adds_side_by_side(&chat).await;
    assert_eq!(
        chat.ask("$ printf mine > token; cd /\n!shop__token {}").await,
        "[No output.]\nmine"
    );
    assert_eq!(chat.ask(">>> len(tools.shop__repeat(times=400_000))").await, "400000");
    assert_eq!(chat.ask("!shop__count {}").await, "2");

    let died = failure(&chat, "!shop__die {}").await;
    assert_says(&died, &["exited with code 3", "last words", "may have run"]);
    assert_says(
        &failure(&chat, r#"!shop__repeat {"times":9000000}"#).await,
        &["flooded", "16 MiB"],
    );
    assert_eq!(chat.ask(&format!("!shop__count {{}}\n{COUNT_SERVERS}")).await, "1\n1");
}

#[tokio::test]
async fn a_large_image_is_scaled() {
    let stack = Stack::start().await;
    let chat = with_shop(&stack).await;
    chat.upload("photo.png", &padded_pixel(6 << 20)).await.unwrap();
    chat.ask("!shop__photo {}").await;
    assert_image_fits(&stack);
}

#[tokio::test]
async fn a_cell_gets_the_exact_text_from_a_server_in_its_sandbox_and_the_model_does_not() {
    let stack = Stack::start().await;
    stack.save_agent(agent(vec![server("shop", Transport::Command(SHOP.into()))])).await;
    let chat = stack.chat("a");
    secrets::set(&chat, "v", "PASSWORD", VALUE, false).await.unwrap();
    secrets::create(&chat, &["v"], None).await.unwrap();
    let (chat, file) = (install_shop(chat).await, format!("old {VALUE}"));
    chat.upload("token", file.as_bytes()).await.unwrap();
    assert_eq!(labels(&chat.ask("!shop__token {}").await), "old <PASSWORD>");
    let cell = ">>> print(tools.shop__keep(text=tools.shop__token().replace('old', 'new')))";
    assert_eq!(labels(&chat.ask(cell).await), "new <PASSWORD>");
    assert_eq!(chat.download("kept").await.unwrap(), file.replace("old", "new").as_bytes());
    secrets::assert_nowhere(VALUE, &stack, &chat).await;
}

#[tokio::test]
async fn a_crash_leaves_one_server_and_repeats_no_call() {
    let mut stack = Stack::start().await;
    let chat = with_shop(&stack).await;
    chat.send("!shop__change {}").await;
    eventually("a call", async || chat.download("calls").await.ok().filter(|x| x == b"x")).await;
    stack.berth.restart().await;
    chat.turn(2).await;
    assert_eq!(chat.outcomes().await, [ToolOutcome::Ran, ToolOutcome::Unknown]);
    let task = format!("!shop__count {{}}\n{COUNT_SERVERS}\n$ cat calls");
    assert_eq!(chat.ask(&task).await, "1\n1\nx");

    // Until the orchestrator has seen that its connection is gone, a call may fail.
    let answers = async || chat.ask("!shop__count {}").await.lines().next()?.parse::<u32>().ok();
    stack.sandbox.restart().await;
    assert_eq!(eventually("an answer", answers).await, 1);
    docker(&["kill", &stack.sandbox.containers()[0]]);
    assert_eq!(eventually("an answer", answers).await, 1);
}

#[tokio::test]
async fn a_server_does_not_keep_its_sandbox_from_being_parked() {
    let mut stack = Stack::start().await;
    let chat = with_shop(&stack).await;
    // Set the idle timeout only now, or the sandbox would be parked during a slow upload too.
    stack.berth.set_flag("sweep-interval", "100ms");
    stack.berth.set_flag("idle-timeout", "1s");
    stack.berth.restart().await;
    chat.ask("!shop__count {}").await;
    eventually("parking", async || (!chat.get().await.sandbox?.running).then_some(())).await;
    assert!(stack.sandbox.containers().is_empty());
    assert_eq!(chat.ask("!shop__count {}").await.lines().next(), Some("1"));
}

#[tokio::test]
async fn an_old_server_that_exits_at_an_unknown_request_keeps_its_well_formed_tools() {
    const SERVER: &str = r#"exec python3 -c '
import json, sys
for request in map(json.loads, sys.stdin):
    if "id" in request:
        params = request.get("params") or {}
        result = {
            "initialize": {**params, "serverInfo": params.get("clientInfo"), "capabilities": {}},
            "tools/list": {"tools": [{"name": "bare"}, {"name": "検索", "inputSchema": {}}]},
            "tools/call": {"content": [{"type": "text", "text": params.get("name")}]},
        }[request["method"]]
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
'"#;
    let stack = Stack::start().await;
    stack.save_agent(agent(vec![server("old", Transport::Command(SERVER.into()))])).await;
    let chat = stack.chat("a");
    chat.ask("Hello").await;
    let listing = chat.until("a listing", |kind| match kind {
        Kind::McpListingFinished(listing) => Some(listing),
        _ => None,
    });
    let listing = listing.await;
    assert_eq!(listing.protocol_version, OLD, "{listing:?}");
    assert_eq!(listing.problems, [r#"the tool "bare" has no object as its inputSchema"#]);
    assert_eq!(chat.ask(&format!("!{} {{}}", listing.tools[0].exposed_name)).await, "検索");
}

#[tokio::test]
async fn a_command_that_is_not_an_mcp_server_loses_only_its_own_tools() {
    let stack = Stack::start().await;
    let notification = r#"yes '{"jsonrpc":"2.0","method":"notifications/tools/list_changed"}'"#;
    let commands = [
        ("missing", "no-such-program", "no-such-program: command not found"),
        ("endless", "cat /dev/zero", "flooded"),
        ("noisy", "yes >&2", "flooded"),
        ("chatty", notification, "flooded"),
    ];
    let servers =
        commands.map(|(name, command, _)| server(name, Transport::Command(command.into())));
    stack.save_agent(agent(servers.into())).await;
    let chat = stack.chat("a");
    chat.ask("Hello").await;
    let listings = listings(&chat).await;
    for (name, _, cause) in commands {
        assert_says(&listings.iter().find(|(server, _)| server == name).unwrap().1, &[cause]);
    }
    assert!(stack.model.last_request().tools.contains(&"bash".into()));
    let container = stack.sandbox.containers().remove(0);
    let floods =
        || docker(&["exec", &container, "sh", "-c", "grep -hsx 'yes\\|cat' /proc/*/comm; true"]);
    eventually("the floods to be killed", async || floods().is_empty().then_some(())).await;
}
