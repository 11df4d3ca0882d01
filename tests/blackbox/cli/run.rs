//! Tests `berth run`: its output, its exit codes, Ctrl-C and reconnecting.

use std::fs::File;

use berth_tests::{
    Certificates, Launch, Port,
    model::{Barrier, Model, Protocol, Reply, Stop},
};
use serde_json::{Value, json};

use super::{Running, User, obedient};

#[tokio::test]
async fn text_is_streamed_and_only_the_final_answer_goes_to_standard_output() {
    let barrier = Barrier::new();
    let first_try = Reply::text("It is 4").and_hold(&barrier).and_disconnect();
    let model = Model::replies([Reply::text("It is 5").after([first_try])]).await;
    let user = User::without_sandbox(&model).await;
    let mut run = user.start("run 'Add 2 and 3'");
    run.shows("It is 4").await;
    barrier.release();
    let outcome = run
        .finish()
        .await
        .exited(0)
        .said("the text above is void")
        .said("[trying again in 1s]")
        .said("[completed");
    assert_eq!(outcome.stdout, "It is 5\n");
}

#[tokio::test]
async fn an_answer_appears_once_when_stdout_and_stderr_are_the_same_file() {
    let model = Model::start(obedient).await;
    let user = User::without_sandbox(&model).await;
    user.write("task", "\u{feff}hello");
    let both = File::create(user.path("both")).unwrap();
    let mut command = user.command("run -");
    command.stdin(File::open(user.path("task")).unwrap());
    command.stdout(both.try_clone().unwrap()).stderr(both);
    assert!(tokio::process::Command::from(command).status().await.unwrap().success());
    let shown = std::fs::read_to_string(user.path("both")).unwrap();
    assert_eq!(shown.matches("You said: hello").count(), 1, "{shown}");
}

#[tokio::test]
async fn files_are_uploaded_and_tool_output_cannot_control_the_terminal() {
    let model = Model::start(obedient).await;
    let user = User::with_sandbox(&model).await;
    user.write("in/note.txt", "\x1b]0;title\x07\u{9b}2J\n");
    user.write("data/a/b.txt", "nested\n");
    let line = "run -s s --file in/note.txt --file data '$ cat note.txt data/a/b.txt'";
    let outcome = user.berth(line).await.exited(0);
    let outcome = outcome.said("→ bash cat note.txt data/a/b.txt\n  │ ␛]0;title␇�2J\n  │ nested\n");
    assert_eq!(outcome.stdout, "Result: �2J\nnested\n");
    assert!(model.last_request().last_user_text().ends_with("/workspace: data, note.txt"));
    assert!(!user.ok("sessions show s").await.contains(['\x1b', '\x07', '\u{9b}']));

    let result = user.json("run -s s --json '$ cat note.txt'").await;
    assert_eq!((&result["session_id"], &result["turn"]), (&json!("s"), &json!(2)));
    assert!(result["output"].as_str().unwrap().contains("\u{9b}2J"));
    assert!(result["usage"]["output_tokens"].as_i64().unwrap() > 0);
}

#[tokio::test]
async fn the_exit_code_tells_how_the_turn_ended() {
    let model = Model::start(|request| match request.last_user_text() {
        "decline" => Reply::text("No.").stop(Stop::Refusal),
        "break" => Reply::error(400, "the model is unwell"),
        _ => Reply::text(format!("{:?}", request.protocol)),
    })
    .await;
    let user = User::without_sandbox(&model).await;
    assert_eq!(user.berth("run decline").await.exited(3).said("[refusal").stdout, "");
    user.berth("run break").await.exited(3).said("the model is unwell");
    let broken = user.berth("run --json break").await.exited(3);
    let result: Value = serde_json::from_str(&broken.stdout).unwrap();
    assert_eq!(result["success"], false);
    assert_eq!(result["stop_reason"], "STOP_REASON_MODEL_ERROR");

    assert_eq!(user.ok(&format!("run --model {} hi", Protocol::Chat.model())).await, "Chat\n");
    let mut as_server = user.command("run hi");
    as_server.env("BERTH_MODEL", Protocol::Chat.model());
    assert_ne!(Running::spawn(&mut as_server).finish().await.exited(0).stdout, "Chat\n");
}

#[tokio::test]
async fn a_request_that_is_refused_says_why_and_leaves_no_session() {
    let model = Model::start(obedient).await;
    let user = User::without_sandbox(&model).await;
    user.write("a/same", "");
    user.write("b/same", "");
    let nowhere = Port::reserve();
    for (line, expected) in [
        ("run ' '", "the task is blank"),
        ("run --file missing.csv hi", "cannot read missing.csv"),
        ("run -f a/same -f b/same hi", "two things called same"),
        ("run --agent nobody hi", "nobody"),
        ("run --session 'a b' hi", "session_id"),
        ("run --model nowhere/x hi", "nowhere"),
        ("run --server 127.0.0.1:1 hi", "write http://HOST:PORT"),
        (&format!("run --server http://{} hi", nowhere.address()), "`berth serve` is running"),
    ] {
        user.berth(line).await.exited(1).said(expected);
    }
    user.berth("run").await.exited(2);
    assert_eq!(user.json("sessions list --json").await, json!([]));

    user.ok("run -s s hi").await;
    user.write("other.yaml", "agent_id: other");
    user.ok("apply other.yaml").await;
    user.berth("run -s s --agent other hi")
        .await
        .exited(1)
        .said("has the agent default, not other");
}

#[tokio::test]
async fn ctrl_c_stops_its_own_task_and_no_other() {
    let barrier = Barrier::new();
    let model = Model::replies([Reply::text("Thinking").and_hold(&barrier)]).await;
    let user = User::without_sandbox(&model).await;
    let mut first = user.start("run -s s first");
    first.shows("Thinking").await;
    let mut second = user.start("run -s s second");
    second.shows("queued behind the running turn").await;
    second.ctrl_c();
    second.finish().await.exited(130).said("withdrawn");
    assert_eq!(user.json("sessions show s --json").await["state"], "SESSION_STATE_RUNNING");

    first.ctrl_c();
    assert_eq!(first.finish().await.exited(130).said("[interrupted").stdout, "");
    barrier.abandoned().await;
    assert_eq!(user.json("sessions show s --json").await["turns"], 1);
}

#[tokio::test]
async fn without_a_server_a_run_exits_at_its_timeout_or_at_a_second_ctrl_c() {
    let barrier = Barrier::new();
    let model = Model::replies([Reply::text("Thinking").and_hold(&barrier)]).await;
    let mut user = User::without_sandbox(&model).await;
    let mut patient = user.start("run -s patient hi");
    let mut hasty = user.start("run -s hasty --reconnect-timeout 100ms hi");
    patient.shows("Thinking").await;
    hasty.shows("Thinking").await;
    user.server.kill();
    hasty.finish().await.exited(1).said("session hasty: no answer from");
    patient.ctrl_c();
    patient.shows("interrupting").await;
    patient.ctrl_c();
    patient.finish().await.exited(130).said("session patient may still be at work");
}

#[tokio::test]
async fn a_run_goes_on_across_a_crash_and_a_restart() {
    let model = Model::start(obedient).await;
    let mut user = User::with_sandbox(&model).await;
    let task = "$ echo ran >>runs; echo waiting; until [ -e go ]; do sleep 0.05; done; cat runs";
    let mut run = user.start(&format!("run -s s '{task}'"));
    run.shows("│ waiting").await;
    user.server.restart().await;
    user.ok("exec s true").await;
    user.server.terminate().await;
    user.server.restart().await;
    user.ok("exec s touch go").await;
    let outcome = run.finish().await.exited(0);
    assert_eq!(outcome.stdout, "Result: waiting\nran\n");
    assert_eq!(outcome.stderr.matches("│ waiting").count(), 1, "{outcome:#?}");
}

#[tokio::test]
async fn a_private_certificate_needs_its_ca() {
    let (model, certificates) = (Model::start(obedient).await, Certificates::new());
    let launch = Launch::orchestrator_alone().model(&model).tls(&certificates);
    let user = User::of(launch.flag("tls-client-ca", certificates.ca.display())).await;
    user.berth("run hi").await.exited(1).said("--server-ca");
    let [ca, cert, key] = [&certificates.ca, &certificates.client_cert, &certificates.client_key]
        .map(|path| path.display());
    let line = format!("run --server-ca {ca} --client-cert {cert} --client-key {key} hi");
    assert_eq!(user.ok(&line).await, "You said: hi\n");
}
