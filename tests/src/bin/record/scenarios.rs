//! The scenarios to record, one per function. `tests/blackbox/released.rs` refers to their sessions
//! by name.

use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use berth_tests::{eventually, run};
use serde_json::{Value, json};

use crate::api::Api;
use crate::peers::{ANSWERED_AT_THE_SECOND_TRY, NEVER_ANSWERED, serve_hook};

const PIXEL: &str = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg==";
const LOOKUP: &str = "!lookup {}";

const ZIP_A_SKILL: &str = r#"
import base64, io, zipfile
archive = io.BytesIO()
with zipfile.ZipFile(archive, "w") as skill:
    skill.writestr("SKILL.md", "---\nname: greet\ndescription: Greets\n---\nSay the phrase.\n")
    skill.writestr("phrase.txt", "Ahoy\n")
print(base64.b64encode(archive.getvalue()).decode())
"#;

const MCP_SERVER: &str = r#"
import json, sys
RESULTS = {
    "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}},
                   "serverInfo": {"name": "table", "version": "1"}},
    "tools/list": {"tools": [{"name": "ping", "inputSchema": {"type": "object"}}]},
    "tools/call": {"content": [{"type": "text", "text": "pong"}]},
}
for call in map(json.loads, sys.stdin):
    if "id" in call:
        answer = {"jsonrpc": "2.0", "id": call["id"], "result": RESULTS.get(call["method"], {})}
        print(json.dumps(answer), flush=True)
"#;

/// Creates every stored resource other than sessions.
pub async fn resources(api: &Api) {
    let skill = run(Command::new("python3").args(["-c", ZIP_A_SKILL]));
    api.call("UploadSkill", json!({"archive": skill})).await;
    let pack =
        json!({"pack_id": "manners", "skills": [{"skill_id": "greet"}], "knowledge": "Be brief."});
    api.call("SavePack", json!({"pack": pack})).await;

    api.call("CreateVault", json!({"vault_id": "safe"})).await;
    let secret =
        json!({"vault_id": "safe", "name": "TOKEN", "value": "open-sesame", "variable": true});
    api.call("SetSecret", secret).await;

    let memory = |text| json!({"store_id": "default", "identity": "ada", "text": text});
    api.call("CreateMemory", memory("The boat is moored at pier nine.")).await;
    let mistake = api.call("CreateMemory", memory("The boat has sunk.")).await;
    api.call("DeleteMemory", json!({"memory_id": mistake["memory"]["memory_id"]})).await;
    api.call("SetProfile", json!({"profile": {"identity": "ada", "text": "Ada sails."}})).await;

    let environment = json!({"environment_id": "harbour", "variables": {"PORT_OF_CALL": "Leith"}});
    api.call("CreateEnvironment", json!({"environment": environment})).await;
    let mut agent =
        json!({"agent_id": "keeper", "toolset": {}, "memory": {}, "pack_ids": ["manners"]});
    api.call("CreateAgent", json!({"agent": agent})).await;
    agent["learn_skills"] = true.into();
    api.call("UpdateAgent", json!({"agent": agent, "allow_missing": true})).await;
}

/// For an orchestrator with a short `--idle-ttl`.
pub async fn expired(api: &Api) {
    api.call("CreateSession", json!({"session_id": "expired"})).await;
    api.event("expired", "session_closed", 1).await;
}

/// Starts on the spare node, which is then drained permanently.
pub async fn moved(api: &Api, node: &Api, spare: &Api) {
    // If a drained node is chosen from stale information, it refuses and the sandbox is placed
    // again.
    node.call("DrainNode", json!({})).await;
    api.ask("moved", "$ echo moved > note").await;
    node.call("DrainNode", json!({"cancel": true})).await;
    spare.call("DrainNode", json!({})).await;
    api.event("moved", "sandbox_moving", 1).await;
    until(api, "moved", |session| session["sandbox"].is_null()).await;
}

/// Idle with files, and the source of a fork and of a rewound fork.
pub async fn files(api: &Api) {
    let task = "$ echo first > note; chmod 750 note; ln -s note link; echo home > ~/kept\n\
        !load_skill {\"name\": \"greet\"}\n\
        >>> print(tools.glob(pattern='*'))";
    let request = json!({
        "session_id": "files", "task": task, "title": "Files", "labels": {"team": "docks"},
        "agent_id": "keeper", "environment_id": "harbour", "vault_ids": ["safe"], "user_id": "ada",
        "attachments": [{"name": "pixel.png", "data": PIXEL}],
    });
    succeed(api, request).await;
    api.event("files", "skill_proposed", 1).await;
    api.ask("files", "$ echo second > note").await;
    let fork = json!({"session_id": "files", "new_session_id": "fork", "turn": 1});
    api.call("ForkSession", fork).await;
    api.call("ForkSession", json!({"session_id": "files", "new_session_id": "rewound"})).await;
    api.call("Rewind", json!({"session_id": "rewound", "turn": 1})).await;
}

/// A command is steered and cancelled, a call finds its sandbox gone, and a cell is left running.
pub async fn disturbed(api: &Api, node: &Api) {
    let id = "disturbed";
    create(api, id, json!({"toolset": {}, "limits": {"cell_yield_time": "1s"}})).await;
    send(api, id, "$ sleep 600").await;
    let call = api.event(id, "tool_call_started", 1).await;
    let steer = json!({"session_id": id, "text": "Stop that.", "delivery": "DELIVERY_STEER"});
    api.call("SendMessage", steer).await;
    api.call("SendMessage", json!({"session_id": id, "text": "Oops.", "request_id": "oops"})).await;
    api.call("WithdrawMessage", json!({"session_id": id, "message_request_id": "oops"})).await;
    api.call("CancelToolCall", json!({"session_id": id, "call_id": call["call_id"]})).await;
    api.event(id, "turn_ended", 1).await;

    let session = until(api, id, |_| true).await;
    node.call("ParkSandbox", json!({"sandbox_id": session["sandbox"]["sandbox_id"]})).await;
    api.ask(id, ">>> import time; time.sleep(600)").await;
}

/// Archived, since its hook does not outlive the recording.
pub async fn archived(api: &Api) {
    let id = "archived";
    let agent = json!({
        "toolset": {},
        "mcp_servers": [{"name": "table", "command": "python3 /workspace/server.py"}],
        "hooks": [{"name": "audit", "url": serve_hook(), "points": ["HOOK_POINT_AFTER_TOOL"], "timeout": "60s"}],
        "output_guardrails": [{"pattern": "Done", "replacement": "Finished"}],
        "policies": {"default": {"rules": [{"tool": "table__ping", "action": "POLICY_ACTION_ASK"}]}},
    });
    create(api, id, agent).await;
    upload(api, id, "server.py", MCP_SERVER).await;
    send(api, id, "!table__ping {}").await;
    api.approve(id).await;
    api.event(id, "turn_ended", 1).await;
    api.call("ArchiveSession", json!({"session_id": id})).await;
    api.event(id, "sandbox_released", 1).await;
}

/// Outgrows a small window, and has a goal, named context and another model.
pub async fn long(api: &Api) {
    let id = "long";
    let model = json!({"name": "anthropic/scripted", "context_window": 8000});
    let agent =
        json!({"model": model, "client_tools": [lookup()], "compaction": {"keep_tokens": 100}});
    create(api, id, agent).await;
    api.call("SetContext", json!({"session_id": id, "name": "plan", "text": "Sail at dawn."}))
        .await;
    api.ask(id, ANSWERED_AT_THE_SECOND_TRY).await;
    for turn in 2..=6 {
        send(api, id, LOOKUP).await;
        api.submit(id, &"tide ".repeat(800)).await;
        api.event(id, "turn_ended", turn).await;
    }
    api.call("Compact", json!({"session_id": id, "instructions": "Keep the tides."})).await;
    api.call("SetModel", json!({"session_id": id, "model": {"name": "openai/scripted"}})).await;
    api.call("SetGoal", json!({"session_id": id, "objective": "Reach Leith."})).await;
    api.call("UpdateGoal", json!({"session_id": id, "state": "GOAL_STATE_PAUSED"})).await;
    api.ask(id, "Where are we?").await;
}

/// Its first sub-agent finishes, its second is stopped, and its third is left waiting for a client.
pub async fn parent(api: &Api) {
    let id = "parent";
    let toolset =
        json!({"default_enabled": false, "overrides": [{"name": "spawn_agent", "enabled": true}]});
    create(api, id, json!({"toolset": toolset, "client_tools": [lookup()]})).await;
    let spawn = format!("!spawn_agent {}", json!({"prompt": LOOKUP}));
    send(api, id, &spawn).await;
    api.submit(id, "High water.").await;
    api.event(id, "turn_ended", 1).await;
    send(api, id, &spawn).await;
    api.pending_call(id).await;
    api.call("Interrupt", json!({"session_id": id})).await;
    send(api, id, &spawn).await;
    api.pending_call(id).await;
}

pub async fn round(api: &Api) {
    let participants = ["writer", "critic"].map(|id| json!({"agent_id": id, "system_prompt": id}));
    let options = json!({"round_robin": {"participants": participants, "max_speeches": 2}});
    succeed(api, json!({"session_id": "round", "task": "Name a boat.", "options": options})).await;
}

pub async fn graded(api: &Api) {
    let options = json!({"outcome": {"checks": ["test -f note"], "rubric": "There is a note."}});
    let task = "$ echo graded > note";
    succeed(api, json!({"session_id": "graded", "task": task, "options": options})).await;
}

pub async fn without_an_image(api: &Api) {
    let environment = json!({"environment_id": "nowhere", "image": "berth-no-such-image"});
    api.call("CreateEnvironment", json!({"environment": environment})).await;
    let request = json!({"session_id": "failed", "environment_id": "nowhere", "task": "$ true"});
    api.call("RunTask", request).await;
}

/// A parked sandbox that belongs to no session, and a snapshot of it.
pub async fn sandbox_alone(node: &Api) {
    node.call("CreateSandbox", json!({"sandbox_id": "box", "variables": {"CARGO": "tea"}})).await;
    node.call("Exec", json!({"sandbox_id": "box", "command": "echo boxed > note"})).await;
    node.call("SnapshotSandbox", json!({"sandbox_id": "box", "snapshot_id": "boxed"})).await;
    node.call("ParkSandbox", json!({"sandbox_id": "box"})).await;
}

pub async fn waiting_for_a_tool(api: &Api) {
    create(api, "tool", json!({"client_tools": [lookup()]})).await;
    send(api, "tool", LOOKUP).await;
    api.pending_call("tool").await;
}

pub async fn waiting_for_approval(api: &Api) {
    let rule = json!({"tool": "bash", "pattern": "cat", "action": "POLICY_ACTION_ASK"});
    create(api, "approval", json!({"toolset": {}, "policies": {"default": {"rules": [rule]}}}))
        .await;
    send(api, "approval", "$ echo approved > note\n$ cat note").await;
    api.pending_call("approval").await;
    api.event("approval", "checkpoint_finished", 1).await;
}

/// For an orchestrator with a short `--idle-timeout`.
pub async fn parked(api: &Api) {
    for id in ["files", "disturbed", "graded"] {
        until(api, id, |session| session["sandbox"]["running"] != true).await;
    }
}

/// Idle, with its sandbox running.
pub async fn awake(api: &Api) {
    api.ask("moved", "$ cat note").await;
}

pub async fn in_a_command(api: &Api) {
    api.ask("cut-command", "$ echo saved > note").await;
    send(api, "cut-command", "$ sleep 600").await;
    api.event("cut-command", "tool_call_started", 2).await;
}

/// With a second message queued.
pub async fn in_a_model_call(api: &Api) {
    api.call("CreateSession", json!({"session_id": "cut-reply"})).await;
    send(api, "cut-reply", NEVER_ANSWERED).await;
    api.event("cut-reply", "model_call_started", 1).await;
    send(api, "cut-reply", "And then?").await;
    api.event("cut-reply", "message_received", 2).await;
}

/// A session to be deleted while its node is down, which leaves a sandbox and a snapshot to remove.
pub async fn pending_delete(api: &Api) {
    api.ask("doomed", "$ echo doomed > note").await;
}

/// Creates a session, and an agent of the same name.
async fn create(api: &Api, id: &str, mut agent: Value) {
    agent["agent_id"] = id.into();
    api.call("CreateAgent", json!({"agent": agent})).await;
    api.call("CreateSession", json!({"session_id": id, "agent_id": id})).await;
}

fn lookup() -> Value {
    json!({"name": "lookup", "input_schema_json": r#"{"type": "object"}"#})
}

async fn send(api: &Api, id: &str, text: &str) {
    api.call("SendMessage", json!({"session_id": id, "text": text})).await;
}

async fn succeed(api: &Api, request: Value) {
    let answer = api.call("RunTask", request).await;
    assert_eq!(answer["success"], true, "{answer:#}");
}

async fn upload(api: &Api, id: &str, path: &str, content: &str) {
    let data = BASE64_STANDARD.encode(content);
    api.call("Upload", json!({"session_id": id, "path": path, "data": data})).await;
}

async fn until(api: &Api, id: &str, holds: impl Fn(&Value) -> bool) -> Value {
    eventually(&format!("{id} to settle"), async || {
        let mut answer = api.call("GetSession", json!({"session_id": id})).await;
        Some(answer["session"].take()).filter(&holds)
    })
    .await
}
