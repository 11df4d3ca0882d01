//! Tests where a sandbox's secrets are, and are not, stored during its life.

use std::collections::BTreeMap;
use std::process::Command;

use berth_api::sandbox::v1 as pb;
use berth_api::v1::exec_response::Update;
use berth_api::v1::vault_service_client::VaultServiceClient;
use berth_api::v1::*;
use berth_shared::status::field;
use berth_tests::{Launch, Postgres, Sandbox, Service, docker};
use futures::TryStreamExt;
use tonic::Status;

use super::pools::{creates, warm_containers};
use crate::sessions::{Chat, Stack};

/// Prints two variables in a form that is not masked.
const SHOW: &str = "echo \"[$FIRST $SECOND]\" | tr a-z A-Z";

fn values(pairs: &[(&str, &str)]) -> BTreeMap<String, String> {
    pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect()
}

fn with_secret(value: &str) -> pb::CreateSandboxRequest {
    pb::CreateSandboxRequest { secrets: values(&[("FIRST", value)]), ..Default::default() }
}

async fn wake(sandbox: &Sandbox, request: pb::WakeSandboxRequest) -> Result<(), Status> {
    let request = pb::WakeSandboxRequest { sandbox_id: sandbox.id.clone(), ..request };
    sandbox.client().wake_sandbox(sandbox.request(request)).await.map(drop)
}

fn giving(secrets: &[(&str, &str)]) -> pb::WakeSandboxRequest {
    let secrets = Some(pb::Variables { values: values(secrets) });
    pb::WakeSandboxRequest { secrets, ..Default::default() }
}

/// Whether the text is in the data directory (including snapshots), the log, or the engine's
/// description of the container.
fn is_stored(service: &Service, value: &str) -> bool {
    let found = Command::new("grep").args(["-rqF", value]).arg(service.data_dir()).status();
    let describes = |container: &String| {
        let inspected = Command::new("docker").args(["inspect", container]).output().unwrap();
        String::from_utf8_lossy(&inspected.stdout).contains(value)
    };
    found.unwrap().success()
        || service.logs().contains(value)
        || service.containers().iter().any(describes)
}

#[tokio::test]
async fn sandboxes_with_different_secrets_share_a_pool_that_never_sees_them() {
    let service = Launch::sandbox().flag("warm", 1).flag("log-level", "debug").start().await;
    for (id, value) in [("a", "secret-of-a"), ("b", "secret-of-b")] {
        warm_containers(&service, 1).await;
        let variables = values(&[("FIRST", "hidden"), ("SECOND", &format!("plain-of-{id}"))]);
        let request = pb::CreateSandboxRequest { variables, ..with_secret(value) };
        let sandbox = service.sandbox(id).create_with(request).await;
        assert_eq!(sandbox.sh("echo $FIRST $SECOND").await, format!("{value} plain-of-{id}"));
        let save = pb::SnapshotSandboxRequest { sandbox_id: id.into(), ..Default::default() };
        sandbox.client().snapshot_sandbox(save).await.unwrap();
        assert!(is_stored(&service, "plain-of-") && !is_stored(&service, value));
        sandbox.delete().await;
    }
    assert_eq!(creates(&service).await, [2.0, 0.0]);

    warm_containers(&service, 1).await;
    assert!(!is_stored(&service, "plain-of-"));
    let [waiting] = &service.containers()[..] else { panic!("one container should be left") };
    let read = "cat /proc/[0-9]*/environ 2>/dev/null; true";
    let variables = docker(&["exec", "--user=1000:1000", waiting, "sh", "-c", read]);
    assert!(variables.contains("LOGNAME=") && !variables.contains("-of-"), "{variables}");
}

#[tokio::test]
async fn secrets_last_for_one_boot_and_the_next_boot_runs_nothing_without_them() {
    let mut service = Launch::sandbox().start().await;
    service.sandbox("a").create_with(with_secret("one")).await;
    service.restart().await;
    let sandbox = service.sandbox("a");
    let in_new_shell =
        pb::ExecRequest { command: SHOW.into(), shell: "new".into(), ..Default::default() };
    assert_eq!(sandbox.try_exec(in_new_shell.clone()).await.unwrap().stdout, "[ONE ]\n");

    sandbox.park().await;
    let refusal = sandbox.try_exec(in_new_shell).await.unwrap_err();
    assert!(refusal.message().contains("WakeSandbox"), "{refusal}");
    let refusal = wake(&sandbox, giving(&[("A=B", "")])).await.unwrap_err();
    assert_eq!(field(&refusal).unwrap(), "secrets.values[\"A=B\"]");
    let large = "x".repeat(90 << 10);
    let too_much = giving(&["A", "B", "C", "D", "E", "F"].map(|name| (name, &*large)));
    assert_eq!(field(&wake(&sandbox, too_much).await.unwrap_err()).unwrap(), "secrets.values");
    wake(&sandbox, giving(&[("SECOND", "two")])).await.unwrap();
    assert_eq!(sandbox.sh(SHOW).await, "[ TWO]");

    sandbox.park().await;
    sandbox.try_create(with_secret("again")).await.unwrap();
    assert_eq!(sandbox.sh(SHOW).await, "[AGAIN ]");

    wake(&sandbox, giving(&[])).await.unwrap();
    sandbox.park().await;
    assert_eq!(sandbox.sh(SHOW).await, "[ ]");
}

async fn set(chat: &Chat, name: &str, value: &str) {
    let mut client = VaultServiceClient::new(chat.channel());
    client
        .create_vault(CreateVaultRequest { vault_id: "v".into(), ..Default::default() })
        .await
        .unwrap();
    let (vault_id, name, value) = ("v".into(), name.into(), value.into());
    let request = SetSecretRequest { vault_id, name, value, variable: true, ..Default::default() };
    client.set_secret(request).await.unwrap();
}

/// A session with two secrets, and the running sandbox that has them.
async fn start(stack: &Stack) -> (Chat, Sandbox) {
    let chat = stack.chat("a");
    set(&chat, "FIRST", "first-old").await;
    set(&chat, "SECOND", "second-old").await;
    let (session_id, vault_ids) = (chat.id.clone(), vec!["v".into()]);
    let request = CreateSessionRequest { session_id, vault_ids, ..Default::default() };
    chat.client().create_session(request).await.unwrap();
    assert_agent_sees(&chat, "[FIRST-OLD SECOND-OLD]").await;
    let sandbox = stack.sandbox.sandbox(&chat.get().await.sandbox.unwrap().sandbox_id);
    (chat, sandbox)
}

async fn assert_agent_sees(chat: &Chat, expected: &str) {
    let output = chat.ask(&format!("$ {SHOW}")).await;
    assert!(output.contains(expected), "{output}");
}

async fn client_sees(chat: &Chat) -> String {
    let request =
        ExecRequest { session_id: chat.id.clone(), command: SHOW.into(), ..Default::default() };
    let mut responses = chat.workspace().exec(request).await.unwrap().into_inner();
    let mut output = Vec::new();
    while let Some(response) = responses.try_next().await.unwrap() {
        if let Some(Update::Stdout(more)) = response.update {
            output.extend(more.data);
        }
    }
    String::from_utf8(output).unwrap().trim().into()
}

#[tokio::test]
async fn a_sessions_sandbox_has_the_current_secrets_however_it_was_woken() {
    let mut stack = Stack::start().await;
    let (chat, sandbox) = start(&stack).await;
    assert!(!is_stored(&stack.sandbox, "first-old"));

    // A download wakes the sandbox without the session knowing.
    chat.upload("f", b"x").await.unwrap();
    chat.ask("$ true").await;
    sandbox.park().await;
    set(&chat, "FIRST", "first-new").await;
    let delete = DeleteSecretRequest { vault_id: "v".into(), name: "SECOND".into() };
    VaultServiceClient::new(chat.channel()).delete_secret(delete).await.unwrap();
    chat.download("f").await.unwrap();
    assert_agent_sees(&chat, "[FIRST-NEW ]").await;

    stack.sandbox.restart().await;
    let cell = chat.ask(">>> import os; print(os.environ['FIRST'].upper())").await;
    assert!(cell.contains("FIRST-NEW"), "{cell}");

    set(&chat, "FIRST", "first-newer").await;
    docker(&["rm", "--force", &stack.sandbox.containers()[0]]);
    stack.sandbox.wait_for_log("lost a sandbox's guest").await;
    assert_eq!(client_sees(&chat).await, "[FIRST-NEWER ]");
    assert_agent_sees(&chat, "[FIRST-NEWER ]").await;
    assert!(!is_stored(&stack.sandbox, "first-new"));
}

#[tokio::test]
async fn secrets_that_were_stored_as_variables_are_erased_from_disk_at_the_next_wake() {
    let stack = Stack::start().await;
    let (chat, sandbox) = start(&stack).await;
    // This leaves the record as 0.1.0 wrote it, with one secret that has since been deleted.
    let stored = values(&[("FIRST", "first-old"), ("DELETED", "deleted-old")]);
    let variables = Some(pb::Variables { values: stored });
    wake(&sandbox, pb::WakeSandboxRequest { variables, ..giving(&[]) }).await.unwrap();
    sandbox.park().await;
    assert!(is_stored(&stack.sandbox, "deleted-old"));

    assert_agent_sees(&chat, "[FIRST-OLD SECOND-OLD]").await;
    assert_eq!(sandbox.sh("echo \"[$DELETED]\"").await, "[]");
    assert!(!is_stored(&stack.sandbox, "deleted-old") && !is_stored(&stack.sandbox, "first-old"));
}

#[tokio::test]
async fn a_value_given_at_a_subagents_wake_stays_masked_for_its_parent_on_both_databases() {
    let postgres = Postgres::start().await;
    let key = "YSBrZXkgZm9yIHRlc3RzIGFuZCBub3RoaW5nIGVsc2U=";
    for database in [None, Some(postgres.url())] {
        let stack = Stack::with(|launch| match database {
            Some(url) => launch.flag("database", url).flag("vault-key", key),
            None => launch,
        })
        .await;
        let (chat, sandbox) = start(&stack).await;
        sandbox.park().await;
        set(&chat, "FIRST", "first-new").await;
        chat.ask(r#"!spawn_agent {"prompt": "$ echo $FIRST > seen"}"#).await;
        assert_eq!(chat.download("seen").await.unwrap(), b"first-new\n");

        set(&chat, "FIRST", "first-newer-still").await;
        let output = chat.ask("$ cat seen; echo read").await;
        assert!(output.contains("read") && !output.contains("first-new"), "{output}");
    }
}
