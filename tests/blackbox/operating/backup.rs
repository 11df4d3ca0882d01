//! Tests `berth backup`, and the restore procedure in `docs/operations/database.md`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Output};

use berth_api::v1::vault_service_client::VaultServiceClient;
use berth_api::v1::*;
use berth_tests::{Launch, Postgres, Service, eventually, isolated, run, tool};
use tempfile::TempDir;

use super::database::{holds, sql};
use crate::sessions::{Chat, Stack, snapshots};

const VAULT_KEY: &str = "YSBrZXkgZm9yIHRlc3RzIGFuZCBub3RoaW5nIGVsc2U=";

fn backup(berth: &Service, file: &Path) -> Command {
    let mut backup = berth.sibling();
    backup.arg("backup").arg(file).env("BERTH_DATABASE", berth.flag("database").unwrap());
    backup
}

fn refusal(command: &mut Command) -> String {
    let Output { status, stderr, .. } = command.output().unwrap();
    assert_eq!(status.code(), Some(1));
    String::from_utf8(stderr).unwrap()
}

/// Gives the session `a` a file and a secret, then backs up while another session writes. Leaves
/// `backup` and `snapshots` in the returned folder, and also returns the command's output.
async fn use_and_back_up(stack: &Stack) -> (TempDir, String) {
    let mut vaults = VaultServiceClient::new(stack.berth.channel());
    vaults
        .create_vault(CreateVaultRequest { vault_id: "v".into(), ..Default::default() })
        .await
        .unwrap();
    let (vault_id, name, value) = ("v".into(), "TOKEN".into(), "open-sesame".into());
    let secret = SetSecretRequest { vault_id, name, value, variable: true, ..Default::default() };
    vaults.set_secret(secret).await.unwrap();
    let (task, vault_ids) = ("$ echo kept > note".into(), vec!["v".into()]);
    let first = RunTaskRequest { task, vault_ids, ..Default::default() };
    assert!(stack.chat("a").run_with(first).await.unwrap().success);

    let (saved, busy) = (TempDir::new().unwrap(), stack.chat("busy"));
    busy.ask("Hello").await;
    let mut backup =
        tokio::process::Command::from(backup(&stack.berth, &saved.path().join("backup")));
    let output = tokio::select! {
        output = backup.output() => output.unwrap(),
        () = async { loop { busy.ask("Hello").await; } } => unreachable!(),
    };
    assert!(output.status.success(), "{output:?}");
    let snapshots = stack.sandbox.data_dir().join("snapshots");
    run(Command::new("cp").arg("-a").arg(snapshots).arg(saved.path()));
    let mode = saved.path().join("backup").metadata().unwrap().permissions().mode();
    assert_eq!((mode & 0o777, fs::read_dir(&saved).unwrap().count()), (0o600, 2));
    stack.chat("a").ask("$ echo later > note").await;
    (saved, String::from_utf8(output.stderr).unwrap())
}

/// Starts the services as if on another machine, which has only the backup.
async fn assert_continues(stack: Stack, saved: &Path, flags: impl FnOnce(Launch) -> Launch) {
    let Stack { model, .. } = stack;
    let node = Launch::sandbox().flag("snapshot-store", saved.join("snapshots").display());
    let stack = Stack::of(model, node, |launch| flags(launch.flag("node-deadline", "2s"))).await;
    let chat = stack.chat("a");
    assert_eq!(chat.get().await.turns, 1);
    let output = chat.ask("$ echo $(cat note) $(echo $TOKEN | tr a-z A-Z)").await;
    assert!(output.contains("kept OPEN-SESAME"), "{output}");
    assert!(stack.model.last_request().user_texts().contains(&"$ echo kept > note"));
    let busy = stack.chat("busy");
    assert_eq!(busy.ask("Again").await, "Again");
    assert_eq!(busy.events().await.len() as i64, busy.get().await.last_sequence);
}

#[tokio::test]
async fn a_session_continues_from_a_sqlite_backup_with_its_files_and_its_vault() {
    let stack = Stack::start().await;
    let (saved, said) = use_and_back_up(&stack).await;
    let key = stack.berth.data_dir().join("berth.db.vault-key");
    assert!(said.contains(key.to_str().unwrap()) && said.contains("snapshot store"), "{said}");

    let folder = TempDir::new().unwrap();
    let file = folder.path().join("berth.db");
    fs::copy(saved.path().join("backup"), &file).unwrap();
    fs::copy(key, folder.path().join("berth.db.vault-key")).unwrap();
    assert_eq!(sql(&file, "PRAGMA integrity_check"), "ok");
    let database = format!("sqlite://{}", file.display());
    assert_continues(stack, saved.path(), |launch| launch.flag("database", database)).await;
}

#[tokio::test]
async fn a_session_continues_from_a_postgres_backup_with_its_files_and_its_vault() {
    let (old, new) = tokio::join!(Postgres::start(), Postgres::start());
    let on = |postgres: &Postgres, launch: Launch| {
        launch.flag("database", postgres.url()).flag("vault-key", VAULT_KEY).flag("lease", "3s")
    };
    let stack = Stack::with(|launch| on(&old, launch)).await;
    let (saved, _) = use_and_back_up(&stack).await;
    let said = refusal(backup(&stack.berth, &saved.path().join("other")).env("PATH", "/nowhere"));
    assert!(said.contains("pg_dump --format=custom") && said.contains(&old.url()), "{said}");

    let mut restore = isolated(tool("pg_restore"));
    restore.args(["--single-transaction", "--no-owner", "--dbname", &new.url()]);
    run(restore.arg(saved.path().join("backup")));
    assert_continues(stack, saved.path(), |launch| on(&new, launch)).await;
}

#[tokio::test]
async fn a_restore_into_a_used_store_brings_back_what_was_deleted_and_frees_what_came_later() {
    let mut stack = Stack::with(|launch| launch.flag("sweep-interval", "200ms")).await;
    let (saved, store) = (TempDir::new().unwrap(), stack.sandbox.data_dir().join("snapshots"));
    let count_is = async |node: &Service, count| {
        eventually("checkpoints", async || (snapshots(node).await.len() == count).then_some(()))
            .await
    };
    stack.chat("known").ask("$ echo one > note").await;
    stack.chat("deleted").ask("$ echo ERASED > note").await;
    count_is(&stack.sandbox, 2).await;
    let file = saved.path().join("berth.db");
    run(&mut backup(&stack.berth, &file));
    run(Command::new("cp").arg("-a").arg(&store).arg(saved.path()));

    stack.chat("known").ask("$ echo two > note").await;
    stack.chat("later").ask("$ echo three > note").await;
    stack.chat("deleted").delete().await;
    // Neither of these is a checkpoint of this deployment.
    let own = stack.chat("later").get().await.sandbox.unwrap().sandbox_id;
    let foreign = stack.sandbox.sandbox("foreign").create().await.id;
    let others = [format!("{}-1-1", "0".repeat(32)), "by-hand".into()];
    for (sandbox_id, snapshot_id) in [foreign, own].into_iter().zip(others.clone()) {
        let save = berth_api::sandbox::v1::SnapshotSandboxRequest {
            sandbox_id,
            snapshot_id,
            ..Default::default()
        };
        stack.sandbox.sandboxes().snapshot_sandbox(save).await.unwrap();
    }
    count_is(&stack.sandbox, 5).await;
    let packs = store.join("tenants/default/packs");
    eventually("erasure", async || (!holds(&packs, "ERASED")).then_some(())).await;

    stack.berth.kill();
    stack.sandbox.kill();
    run(Command::new("cp").arg("-a").arg(saved.path().join("snapshots/.")).arg(&store));
    stack.berth.set_flag("database", format!("sqlite://{}", file.display()));
    stack.sandbox.restart().await;
    stack.berth.restart().await;
    let found =
        async || (sql(&file, "SELECT COUNT(*) FROM unclaimed_snapshots") == "2").then_some(());
    eventually("the search", found).await;
    assert_eq!(snapshots(&stack.sandbox).await.len(), 6);
    assert!(stack.chat("deleted").ask("$ cat note").await.contains("ERASED"));

    stack.chat("known").delete().await;
    stack.chat("deleted").delete().await;
    count_is(&stack.sandbox, 3).await;
    sql(&file, "UPDATE unclaimed_snapshots SET found_at = 0");
    count_is(&stack.sandbox, 2).await;
    assert_eq!(snapshots(&stack.sandbox).await, others);
}

#[tokio::test]
async fn a_backup_replaces_nothing_and_one_that_fails_leaves_nothing() {
    let (berth, folder) = (Launch::orchestrator_alone().start().await, TempDir::new().unwrap());
    Chat::new(&berth, "a").create().await;
    let [old, new, absent] = ["old", "new", "absent.db"].map(|name| folder.path().join(name));
    fs::write(&old, "precious").unwrap();
    assert!(refusal(&mut backup(&berth, &old)).contains("name a new file"));
    for wrong in [&absent, &old] {
        let database = format!("sqlite://{}", wrong.display());
        assert!(
            refusal(backup(&berth, &new).env("BERTH_DATABASE", database)).contains("--database")
        );
    }

    // A file size limit simulates a disk that fills up partway.
    let whole = backup(&berth, &new);
    let mut cut = isolated("sh");
    cut.args(["-c", "trap '' XFSZ; ulimit -f 128; exec \"$@\"", "sh"]).arg(whole.get_program());
    cut.args(whole.get_args()).env("BERTH_DATABASE", berth.flag("database").unwrap());
    assert!(refusal(&mut cut).contains("cannot back up"));

    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    assert_eq!(fs::read_to_string(old).unwrap(), "precious");
}
