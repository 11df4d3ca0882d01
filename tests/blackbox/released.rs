//! Tests that the current binaries can open and continue the data that each release stored.
//! `tests/src/bin/record` wrote the data, and its scenarios describe each session's history.

#[path = "../src/bin/record/api.rs"]
mod api;

use std::fs;
use std::path::Path;
use std::process::Command;

use berth_tests::model::{Barrier, Model};
use berth_tests::{
    Launch, Postgres, Service, eventually, isolated, repository, run, tool, unique_name,
};
use futures::future::join_all;
use serde_json::{Value, json};
use tempfile::TempDir;

use self::api::{Api, VAULT_KEY, items, text};
use crate::sessions::obey;

/// The longest duration that a flag accepts. Nothing in a recording may expire, however old it is.
const TEN_YEARS: &str = "3650d";

#[tokio::test]
async fn what_each_release_left_in_sqlite_reads_the_same_and_continues() {
    for copy in copies("sqlite.tar.gz") {
        open(copy.path(), &format!("sqlite://{}/berth.db", copy.path().display())).await;
    }
}

#[tokio::test]
async fn what_each_release_left_in_postgres_reads_the_same_and_continues() {
    for copy in copies("postgres.tar.gz") {
        let postgres = Postgres::start().await;
        let mut psql = isolated(tool("psql"));
        psql.args([&postgres.url(), "-X", "--set=ON_ERROR_STOP=1", "--file"]);
        run(psql.arg(copy.path().join("berth.sql")));
        open(copy.path(), &postgres.url()).await;
    }
}

fn copies(archive: &str) -> impl Iterator<Item = TempDir> {
    let releases = fs::read_dir(repository().join("tests/released")).unwrap();
    let releases = Vec::from_iter(releases.map(|release| release.unwrap().path()));
    assert!(!releases.is_empty());
    releases.into_iter().map(move |release| {
        eprintln!("opening {}", release.display());
        let copy = TempDir::new().unwrap();
        let mut tar = Command::new("tar");
        run(tar.arg("-xzf").arg(release.join(archive)).arg("-C").arg(copy.path()));
        copy
    })
}

async fn open(copy: &Path, database: &str) {
    let saved: Value =
        serde_json::from_slice(&fs::read(copy.join("answers.json")).unwrap()).unwrap();
    let node = start_under_new_names(&copy.join("sandbox")).await;
    let sandboxes = &Api::sandbox(&node);
    assert_same_answers(sandboxes, &saved["sandbox"]).await;

    // Interrupted turns resume by themselves, but none ends until everything has been compared.
    let compared = Barrier::new();
    let barrier = compared.clone();
    let model = Model::start(move |request| obey(request).held(&barrier)).await;
    let berth = Launch::orchestrator(&node)
        .model(&model)
        .env("BERTH_VAULT_KEY", VAULT_KEY)
        .flag("database", database)
        .flag("idle-ttl", TEN_YEARS)
        .flag("idle-timeout", TEN_YEARS)
        .flag("node-deadline", "8s")
        .start()
        .await;
    let api = &Api::orchestrator(&berth, text(&saved["key"]));
    assert_same_answers(api, &saved["orchestrator"]).await;
    the_stored_calls_are_counted(api).await;
    the_stored_sessions_match_the_filters(api).await;
    compared.release();

    tokio::join!(
        the_files_come_back(api),
        the_secret_opens_the_memory_is_found_and_the_skill_loads(api),
        the_waiting_calls_take_their_answers(api),
        the_interrupted_turns_end(api),
        the_sandbox_of_no_session_is_restored(sandboxes),
    );
    let idle = api.call("ListSessions", json!({"state": "SESSION_STATE_IDLE"})).await;
    for session in items(&idle["sessions"]) {
        assert_eq!(api.ask(text(&session["session_id"]), "Still there?").await, "Still there?");
    }
}

/// Instance names and volume ids must be unique on an engine, and other copies of this test may be
/// using the same engine. The service therefore gets new ones: sessions find their old node gone,
/// and its snapshots on this node.
async fn start_under_new_names(data: &Path) -> Service {
    let instance = unique_name();
    fs::write(data.join("instance"), &instance).unwrap();
    for record in Vec::from_iter(fs::read_dir(data.join("sandboxes")).unwrap()) {
        let (old, new) = (record.unwrap().file_name(), format!("{:032x}", fastrand::u128(..)));
        for folder in ["sandboxes", "baselines"].map(|name| data.join(name)) {
            if folder.join(&old).exists() {
                fs::rename(folder.join(&old), folder.join(&new)).unwrap();
            }
        }
    }
    Launch::sandbox()
        .flag("data-dir", data.display())
        .flag("instance", instance)
        .flag("quarantine", TEN_YEARS)
        .start()
        .await
}

async fn assert_same_answers(api: &Api, calls: &Value) {
    for call in items(calls) {
        let (method, request, saved) = (text(&call["method"]), &call["request"], &call["answer"]);
        let mut answer = api.call(method, request.clone()).await;
        if call["grows"] == true {
            answer["events"].as_array_mut().unwrap().truncate(items(&saved["events"]).len());
        }
        assert_includes(&answer, saved, &format!("{method} {request}: "));
    }
}

/// Asserts equality, ignoring fields that have been added since the release.
fn assert_includes(today: &Value, saved: &Value, path: &str) {
    match (today, saved) {
        (Value::Object(_), Value::Object(fields)) => {
            for (name, saved) in fields {
                assert_includes(&today[name], saved, &format!("{path}.{name}"));
            }
        }
        (Value::Array(today), Value::Array(saved)) if today.len() == saved.len() => {
            for (index, (today, saved)) in today.iter().zip(saved).enumerate() {
                assert_includes(today, saved, &format!("{path}[{index}]"));
            }
        }
        _ => assert_eq!(today, saved, "{path}"),
    }
}

async fn the_stored_calls_are_counted(api: &Api) {
    let report = eventually("the stored sessions to be counted", async || {
        let report = api.call("ListUsage", json!({"group_by": ["model"]})).await;
        (report["incomplete"] != true).then_some(report)
    });
    let report = report.await;
    let is_named = |row: &Value| text(&row["group"][0]).contains('/');
    let rows = items(&report["rows"]);
    assert!(!rows.is_empty() && rows.iter().all(is_named), "{report:#}");
}

async fn the_stored_sessions_match_the_filters(api: &Api) {
    let all = api.call("ListSessions", json!({"view": "SESSION_VIEW_FULL"})).await;
    for session in items(&all["sessions"]) {
        assert_eq!(session["agent"]["agent_id"], session["agent_id"]);
        let is_closed = ["ARCHIVED", "EXPIRED"].map(|it| text(&session["state"]).ends_with(it));
        assert_eq!(session["close_time"].is_string(), is_closed.contains(&true), "{session}");
        let filter = json!({
            "agent_id": session["agent_id"], "create_time": {"start_time": session["create_time"]},
        });
        let found = api.call("ListSessions", filter).await;
        let found = items(&found["sessions"]);
        assert!(found.iter().all(|it| it["agent_id"] == session["agent_id"]));
        assert!(found.iter().any(|it| it["session_id"] == session["session_id"]), "{session}");
    }
}

async fn the_files_come_back(api: &Api) {
    let everything = "$ echo $(cat link ~/kept; stat -c %a note)";
    let checks = [
        ("files", everything, "second home 750"),
        ("fork", everything, "first home 750"),
        ("rewound", everything, "first home 750"),
        ("moved", "$ cat note", "moved"),
    ];
    join_all(checks.map(|(session, task, expected)| assert_says(api, session, task, expected)))
        .await;
}

async fn the_secret_opens_the_memory_is_found_and_the_skill_loads(api: &Api) {
    let session = json!({
        "session_id": "new", "agent_id": "keeper", "environment_id": "harbour",
        "vault_ids": ["safe"], "user_id": "ada",
    });
    api.call("CreateSession", session).await;
    for (task, expected) in [
        ("$ echo $TOKEN $PORT_OF_CALL | tr a-z A-Z", "OPEN-SESAME LEITH"),
        (r#"!memory_search {"query": "mooring"}"#, "pier nine"),
        (r#"!load_skill {"name": "greet"}"#, "Say the phrase."),
        ("$ find ~ -name phrase.txt | xargs cat", "Ahoy"),
    ] {
        assert_says(api, "new", task, expected).await;
    }
}

async fn the_waiting_calls_take_their_answers(api: &Api) {
    api.approve("approval").await;
    api.submit("tool", "Low water.").await;
    api.submit("parent", "Slack water.").await;
    assert_ends(api, "tool", 1, "Low water.").await;
    assert_ends(api, "parent", 3, "Slack water.").await;
    assert_ends(api, "approval", 1, "approved").await;
}

async fn the_interrupted_turns_end(api: &Api) {
    assert_ends(api, "cut-reply", 1, "Take your time.").await;
    assert_ends(api, "cut-reply", 2, "And then?").await;
    assert_ends(api, "cut-command", 2, "The outcome is unknown").await;
    assert_says(api, "cut-command", "$ echo $(cat note) it", "saved it").await;
}

async fn the_sandbox_of_no_session_is_restored(node: &Api) {
    node.call("RestoreSandbox", json!({"sandbox_id": "box", "snapshot_id": "boxed"})).await;
    let command = json!({"sandbox_id": "box", "command": "echo $(cat note) $CARGO"});
    assert_eq!(node.call("Exec", command).await["stdout"], "boxed tea\n");
}

async fn assert_says(api: &Api, session: &str, task: &str, expected: &str) {
    let output = api.ask(session, task).await;
    assert!(output.contains(expected), "{session}, {task}: {output}");
}

async fn assert_ends(api: &Api, session: &str, turn: usize, expected: &str) {
    let result = api.event(session, "turn_ended", turn).await;
    let is_right = result["success"] == true && text(&result["output"]).contains(expected);
    assert!(is_right, "{session}: {result:#}");
}
