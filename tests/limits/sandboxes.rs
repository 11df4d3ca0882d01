//! Tests the sandbox service's limits on sandboxes, snapshots, executions and files.

use berth_tests::{Launch, Service};
use futures::{FutureExt, StreamExt, stream};
use serde_json::{Value, json};

use crate::client::Client;
use crate::definitions::variables;
use crate::rows::*;
use crate::tally::Tally;
use crate::{DAY, KIB, MIB};

/// A service with one sandbox, which is the target of every call.
struct Node {
    api: Client,
    _service: Service,
}

fn to_sandbox(request: Value) -> Value {
    with(&request, "sandbox_id", json!("a"))
}

fn comment(bytes: usize) -> Value {
    padded("#", bytes, "").into()
}

impl Node {
    async fn start(sandbox: Value) -> Self {
        let service = Launch::sandbox().start().await;
        let node = Self { api: Client::sandbox(&service), _service: service };
        node.must("CreateSandbox", sandbox).await;
        node
    }

    async fn call(&self, method: &str, request: Value) -> Result<Value, String> {
        self.api.call(method, to_sandbox(request)).await
    }

    async fn must(&self, method: &str, request: Value) -> Value {
        self.api.must(method, to_sandbox(request)).await
    }

    async fn sh(&self, command: String) -> Value {
        let result = self.must("Exec", json!({ "command": command })).await;
        assert!(result["exit_code"].is_null(), "{result}");
        result
    }

    async fn python(&self, code: String) -> Value {
        self.must("RunPython", json!({ "code": code })).await
    }
}

fn length(list: &Value) -> usize {
    list.as_array().map_or(0, Vec::len)
}

#[tokio::test]
async fn sandboxes_and_their_memory_are_limited() {
    let service = Launch::sandbox().flag("max-memory", "256MiB").start().await;
    let (api, mut tally) = (Client::sandbox(&service), Tally::default());
    let rows = [
        most("labels", 64, map),
        most("labels.a", KIB, |n| text(n - 1)).naming(r#"labels["a"]"#),
        most("lifetime", 3_650 * DAY, seconds).stated("3650d"),
        most("variables", 512 * KIB, variables),
    ];
    let sandbox = |bytes| json!({ "resources": { "memory_bytes": bytes } });
    tally.fields(&api, "CreateSandbox", sandbox(48 * MIB), rows).await;
    let memory = async |n| api.call("CreateSandbox", sandbox(n - 4 * 48 * MIB)).await;
    let words = ["ResourceExhausted AT_CAPACITY", "--max-memory"];
    tally.refuses("memory, summed", 256 * MIB, &words, memory).await;
}

#[tokio::test]
async fn snapshots_are_limited() {
    let node = Node::start(json!({ "resources": { "disk_bytes": MIB } })).await;
    let mut tally = Tally::default();
    let lifetime = most("lifetime", 3_650 * DAY, seconds).stated("3650d");
    tally.fields(&node.api, "SnapshotSandbox", to_sandbox(json!({})), [lifetime]).await;
    node.must("SnapshotSandbox", json!({ "snapshot_id": "s" })).await;
    let files = most("files", 100_000, |n| vec![json!({ "path": "f" }); n].into());
    tally.fields(&node.api, "ComposeSnapshot", json!({ "base_snapshot_id": "s" }), [files]).await;
    let unlisted = async |n| {
        let files = Vec::from_iter((0..n).map(|at| json!({ "path": format!("/{at}") })));
        node.api.call("ComposeSnapshot", json!({ "base_snapshot_id": "s", "files": files })).await
    };
    tally.refuses("unlisted names", 10_000, &["SNAPSHOT_REFUSED", "10000"], unlisted).await;
    let names = most("tool_names", 100, names);
    tally.fields(&node.api, "CompareSnapshots", json!({ "snapshot_id": "s" }), [names]).await;

    let snapshot_after = async |command: String| {
        node.sh(format!("cd; find . /workspace -mindepth 1 -delete; cd /workspace; {command}"))
            .await;
        node.call("SnapshotSandbox", json!({})).await
    };
    let refused = "FailedPrecondition SNAPSHOT_REFUSED";
    let data = async |n| snapshot_after(format!("fallocate -l {n} data")).await;
    tally.refuses("data", 2 * MIB, &[refused, "twice disk_bytes"], data).await;
    let path = async |n: usize| {
        let folder = format!("{}/", x(199)).repeat(20);
        let name = x(n - "/workspace/".len() - 3 * folder.len() - 200);
        let deeper = format!("mkdir -p {folder}; cd -P {folder}; ").repeat(3);
        let command = format!("({deeper} mkdir {0}; touch {0}/{name})", x(199));
        snapshot_after(command).await.unwrap()["snapshot"]["left_out"].is_null()
    };
    tally.cuts("a path", 12_288, path).await;
}

#[tokio::test]
async fn commands_and_cells_are_limited() {
    let (node, mut tally) = (Node::start(json!({})).await, Tally::default());
    let (api, command) = (&node.api, to_sandbox(json!({ "command": "true" })));
    let rows = [
        most("command", 4 * MIB, comment),
        most("timeout", 30 * DAY, seconds).stated("30d"),
        most("lease.holder", 256, text),
    ];
    tally.fields(api, "Exec", command.clone(), rows).await;
    tally.fields(api, "StartProcess", command, [most("command", 120 * KIB, comment)]).await;
    tally.fields(api, "RunPython", to_sandbox(json!({})), [most("code", 4 * MIB, comment)]).await;

    let listed = async |n| {
        let started = node.must("StartProcess", json!({ "command": comment(n) })).await;
        started["process"]["command"] == comment(n)
    };
    tally.cuts("a listed command", KIB, listed).await;
    let output = async |n| node.sh(format!("yes | head -c {n}")).await["truncated"].is_null();
    tally.cuts("a stream", MIB, output).await;
    for (code, place) in [
        ("type('', (), {'__repr__': lambda _: TEXT})()", "/result"),
        ("raise Exception(TEXT)", "/error/message"),
    ] {
        let is_whole = async |n| {
            let cell = node.python(code.replace("TEXT", &format!("'x' * {n}"))).await;
            cell.pointer(place) == Some(&text(n))
        };
        tally.cuts(place, 64_000, is_whole).await;
    }
    let displays = async |count: usize, bytes: usize| {
        let page = format!("type('', (), {{'_repr_html_': lambda _: 'x' * {bytes}}})()");
        let cell = node.python(format!("for _ in range({count}): display({page})")).await;
        length(&cell["displays"]) == count
    };
    tally.cuts("displays", 64, async |n| displays(n, 1).await).await;
    tally.cuts("a display", 12 * MIB, async |n| displays(1, n).await).await;

    let cell = |id: String, code: String| {
        let python = to_sandbox(json!({ "execution_id": id, "code": code }));
        json!({ "python": python, "tools": ["t"] })
    };
    let tools = most("tools", 10_000, names);
    tally.fields(api, "StreamExecution", cell(String::new(), "1".into()), [tools]).await;
    // The tool's name and a line break count too.
    let asking =
        |n: usize| cell(n.to_string(), format!("tools.t(a='x' * {})", n - r#"t {"a": ""}"#.len()));
    let arguments = async |n| {
        let last = api.must("StreamExecution", asking(n)).await;
        last.get("tool_request").map(drop).ok_or_else(|| last["python"]["error"].to_string())
    };
    tally.refuses("a call's arguments", MIB, &["ToolError", "1048576 bytes"], arguments).await;
    let answer = with(&asking(MIB), "answer.index", json!(1));
    tally.fields(api, "StreamExecution", answer, [most("answer.text", 4 * MIB, text)]).await;
}

#[tokio::test]
async fn one_shot_commands_are_limited() {
    let (node, mut tally) = (Node::start(json!({})).await, Tally::default());
    let long = |n| {
        let mut argv = vec![x(64 * KIB); 31];
        argv.push(x(n - 31 * 64 * KIB));
        argv.into()
    };
    let rows = [
        most("argv", 100_000, |n| vec!["true"; n].into()),
        most("argv", 2 * MIB, long),
        most("argv[1]", 128 * KIB - 1, text),
        most("env", 512 * KIB, variables),
    ];
    tally.fields(&node.api, "Exec", to_sandbox(json!({ "argv": ["true", ""] })), rows).await;
    let command = most("command", 120 * KIB, comment);
    tally.fields(&node.api, "Exec", to_sandbox(json!({ "user": "root" })), [command]).await;
}

#[tokio::test]
async fn stored_results_and_lease_holders_are_limited() {
    let (node, mut tally) = (Node::start(json!({})).await, Tally::default());
    let write = async |id: String, holder: String, epoch| {
        let lease = json!({ "holder": holder, "epoch": epoch });
        node.call("WriteFile", json!({ "path": "f", "execution_id": id, "lease": lease })).await
    };
    // Only the order of the first two matters.
    let add = async |n: usize| write(format!("e{n}"), format!("h{n}"), 2).await.unwrap();
    add(1).await;
    add(2).await;
    stream::iter(3..=1_025).for_each_concurrent(8, |n| add(n).map(drop)).await;
    let result = async |n: usize| {
        let name = to_sandbox(json!({ "execution_id": format!("e{}", 1_026 - n) }));
        node.api.call("StreamExecution", json!({ "attach": name })).await
    };
    tally.refuses("results kept", 1_024, &["OUTCOME_UNKNOWN"], result).await;
    // Adding the oldest holder again evicts the next oldest, so that one is checked first.
    assert!(write(String::new(), "h2".into(), 1).await.unwrap_err().contains("STALE_LEASE"));
    write(String::new(), "h1".into(), 1).await.unwrap();
}

#[tokio::test]
async fn shells_and_running_executions_are_limited() {
    let node = Node::start(json!({ "resources": { "processes": 2_048 } })).await;
    let mut tally = Tally::default();
    // The first is the default shell. Reusing a name or an id does not count against the limit
    // again.
    let shells = async |n| {
        for index in 0..n {
            node.call("Exec", json!({ "command": "true", "shell": x(index) })).await?;
        }
        Ok::<_, String>(())
    };
    tally.refuses("shells", 64, &["ResourceExhausted", "64 shells"], shells).await;
    let running = async |n| {
        for index in 0..n {
            let id = format!("p{index}");
            let process = json!({ "command": "exec sleep 1d", "execution_id": id });
            node.call("StartProcess", process).await?;
        }
        Ok::<_, String>(())
    };
    tally.refuses("executions", 256, &["ResourceExhausted", "256 executions"], running).await;
}

#[tokio::test]
async fn file_operations_are_limited() {
    let (node, mut tally) = (Node::start(json!({})).await, Tally::default());
    let path = most("path", 4_095, |n| json!("/".repeat(n)));
    tally.fields(&node.api, "StatFile", to_sandbox(json!({})), [path]).await;
    for method in ["Glob", "Grep"] {
        let pattern = most("pattern", 16 * KIB, text);
        tally.fields(&node.api, method, to_sandbox(json!({})), [pattern]).await;
    }

    let after = async |command: String, method, request| {
        node.sh(format!("rm -f *; {command}")).await;
        node.call(method, request).await
    };
    for (method, request, field, limit) in [
        ("ListFiles", json!({}), "files", 100),
        ("ListFiles", json!({ "page_size": 1_001 }), "files", 1_000),
        ("Glob", json!({ "pattern": "*" }), "paths", 1_000),
        ("Grep", json!({ "pattern": "." }), "matches", 1_000),
    ] {
        let is_whole = async |n| {
            let files = format!("for n in $(seq {n}); do echo x > $n; done");
            let found = after(files, method, request.clone()).await.unwrap();
            assert_eq!(length(&found[field]), limit);
            found["truncated"].is_null() && found["next_page_token"].is_null()
        };
        tally.cuts(method, limit, is_whole).await;
    }

    let file = |n: usize| format!("{{ head -c {} /dev/zero | tr '\\0' x; printf yz; }} > f", n - 2);
    let read = async |n| {
        let read = after(file(n), "ReadFile", json!({ "path": "f" })).await.unwrap();
        read["data"] == base64(padded("", n, "yz").as_bytes())
    };
    tally.cuts("a read", 3 * MIB, read).await;
    let edit = json!({ "path": "f", "old_text": "yz", "new_text": "zy" });
    let edited = async |n| after(file(n), "EditFile", edit.clone()).await;
    tally.refuses("an edit", 32 * MIB, &["ResourceExhausted", "33554432 bytes"], edited).await;
    let grep = async |n| after(file(n), "Grep", json!({ "pattern": "yz" })).await.unwrap();
    let shown = async |n| grep(n).await["matches"][0]["line"] == padded("", n, "yz");
    tally.cuts("a line shown", 1_000, shown).await;
    tally.cuts("a line searched", 4 * MIB, async |n| length(&grep(n).await["matches"]) == 1).await;
}
