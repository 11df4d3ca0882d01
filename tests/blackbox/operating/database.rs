//! Tests that SQLite's files are complete after a stop, and that deleted data is erased from them.

use std::fs;
use std::path::Path;
use std::process::Command;

use berth_api::v1::agent_service_client::AgentServiceClient;
use berth_api::v1::memory_service_client::MemoryServiceClient;
use berth_api::v1::skill_service_client::SkillServiceClient;
use berth_api::v1::vault_service_client::VaultServiceClient;
use berth_api::v1::*;
use berth_tests::model::Model;
use berth_tests::{Launch, Service, eventually, isolated, repository, run, tool};
use tempfile::TempDir;

use crate::sessions::{Chat, obey};

const MARK: &str = "xylophonist4711";

/// Runs statements on the file, and returns the first value that the last one gives.
pub fn sql(file: &Path, statements: &str) -> String {
    let script = "import sqlite3, sys
database = sqlite3.connect(sys.argv[1], 60, isolation_level=None)
rows = [database.execute(sql).fetchone() for sql in sys.argv[2].split(';')]
print(rows[-1][0] if rows[-1] else '')";
    run(isolated(tool("python3")).args(["-c", script]).arg(file).arg(statements))
}

/// Whether any file in the folder contains the text.
pub fn holds(folder: &Path, text: &str) -> bool {
    let found = Command::new("grep").args(["-rqaF", text]).arg(folder).status().unwrap();
    assert_ne!(found.code(), Some(2));
    found.success()
}

fn count_in_a_copy(berth: &Service, table: &str) -> String {
    let copy = TempDir::new().unwrap();
    let file = copy.path().join("copy.db");
    fs::copy(berth.data_dir().join("berth.db"), &file).unwrap();
    sql(&file, &format!("SELECT COUNT(*) FROM {table}"))
}

#[tokio::test]
async fn the_database_file_alone_is_complete_after_each_stop_and_each_operator_command() {
    let mut berth = Launch::orchestrator_alone().start().await;
    for round in 1..=5 {
        let _watcher = Chat::new(&berth, &round.to_string()).create().await.watch(0).await;
        assert!(berth.terminate().await.success());
        assert_eq!(count_in_a_copy(&berth, "sessions"), round.to_string());
        berth.restart().await;
    }

    Chat::new(&berth, "").try_create().await.unwrap();
    berth.kill();
    let database = format!("--database={}", berth.flag("database").unwrap());
    for round in 1..=5 {
        run(berth.sibling().args(["keys", "create", &database]));
        assert_eq!(count_in_a_copy(&berth, "api_keys"), round.to_string());
        let tenant = format!("t{round}");
        run(berth.sibling().args(["tenants", "set", &tenant, "--max-sessions=1", &database]));
        assert_eq!(count_in_a_copy(&berth, "tenants WHERE max_sessions = 1"), round.to_string());
    }
    assert_eq!(count_in_a_copy(&berth, "sessions"), "6");
}

/// Asserts that the marker is in the files before `delete`, and is gone as soon as it returns.
async fn assert_erases<T>(
    berth: &Service,
    mark: &str,
    delete: impl Future<Output = Result<T, tonic::Status>>,
) {
    assert!(holds(berth.data_dir(), mark));
    delete.await.unwrap();
    assert!(!holds(berth.data_dir(), mark));
}

#[tokio::test]
async fn a_deleted_session_and_its_blobs_are_erased_from_the_files_while_the_server_runs() {
    let model = Model::start(obey).await;
    let berth = Launch::orchestrator_alone().model(&model).start().await;
    let (chat, neighbour) = (Chat::new(&berth, "a"), Chat::new(&berth, "b"));
    let pdf = format!("%PDF-1.4\n/Type /Page\n{}\n%%EOF\n", MARK.repeat(2_000));
    let first = RunTaskRequest {
        task: MARK.repeat(2_000),
        title: MARK.into(),
        labels: [("patient".into(), MARK.into())].into(),
        attachments: vec![Attachment { name: "a.pdf".into(), data: pdf.into() }],
        ..Default::default()
    };
    chat.run_with(first).await.unwrap();
    for _ in 0..5 {
        tokio::join!(chat.ask(MARK), neighbour.ask("Stays"));
    }
    let file = berth.data_dir().join("berth.db");
    assert_eq!(sql(&file, "SELECT COUNT(*) FROM blobs"), "1");

    let delete = DeleteSessionRequest { session_id: "a".into() };
    assert_erases(&berth, MARK, berth.sessions().delete_session(delete)).await;
    assert_eq!(neighbour.ask("Still here").await, "Still here");
    assert_eq!(sql(&file, "PRAGMA integrity_check"), "ok");
}

#[tokio::test]
async fn whatever_else_is_deleted_or_replaced_is_erased_from_the_files_too() {
    let berth = Launch::orchestrator_alone().start().await;
    let mut memories = MemoryServiceClient::new(berth.channel());
    let mut add = async |text: &str| {
        let request = CreateMemoryRequest { text: text.into(), ..Default::default() };
        memories.create_memory(request).await.unwrap().into_inner().memory.unwrap().memory_id
    };
    add("Stays").await;
    let memory_id = add(MARK).await;
    let update = UpdateMemoryRequest { memory_id: memory_id.clone(), text: "zebra0815".into() };
    assert_erases(&berth, MARK, memories.update_memory(update)).await;
    let delete = DeleteMemoryRequest { memory_id };
    assert_erases(&berth, "zebra0815", memories.delete_memory(delete)).await;

    let profile = |text: &str| SetProfileRequest {
        profile: Some(Profile { identity: "ann".into(), text: text.into() }),
    };
    memories.set_profile(profile(MARK)).await.unwrap();
    assert_erases(&berth, MARK, memories.set_profile(profile("zebra0815"))).await;
    let delete = DeleteProfileRequest { identity: "ann".into() };
    assert_erases(&berth, "zebra0815", memories.delete_profile(delete)).await;

    // A secret's value is encrypted, so the test looks for its name instead.
    let mut vaults = VaultServiceClient::new(berth.channel());
    vaults
        .create_vault(CreateVaultRequest { vault_id: "v".into(), ..Default::default() })
        .await
        .unwrap();
    for name in [MARK, "zebra0815"] {
        let (vault_id, name, value) = ("v".into(), name.into(), "a-long-value".into());
        let secret = SetSecretRequest { vault_id, name, value, ..Default::default() };
        vaults.set_secret(secret).await.unwrap();
    }
    let delete = DeleteSecretRequest { vault_id: "v".into(), name: MARK.into() };
    assert_erases(&berth, MARK, vaults.delete_secret(delete)).await;
    let delete = DeleteVaultRequest { vault_id: "v".into() };
    assert_erases(&berth, "zebra0815", vaults.delete_vault(delete)).await;

    for version in 1..=2 {
        crate::skills::save(&berth, "notes", &format!("{MARK} {version}")).await;
    }
    let delete = DeleteSkillRequest { skill_id: "notes".into() };
    assert_erases(&berth, MARK, SkillServiceClient::new(berth.channel()).delete_skill(delete))
        .await;

    let mut agents = AgentServiceClient::new(berth.channel());
    let agent = Agent { agent_id: "a".into(), description: MARK.into(), ..Default::default() };
    agents.create_agent(CreateAgentRequest { agent: Some(agent) }).await.unwrap();
    let delete = DeleteAgentRequest { agent_id: "a".into() };
    assert_erases(&berth, MARK, agents.delete_agent(delete)).await;
}

#[tokio::test]
async fn what_the_first_release_deleted_is_erased_from_the_files_at_the_first_start() {
    let (copy, folder) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let archive = repository().join("tests/released/0.1.0/sqlite.tar.gz");
    run(Command::new("tar").arg("-xzf").arg(archive).arg("-C").arg(copy.path()));
    let file = folder.path().join("berth.db");
    sql(&copy.path().join("berth.db"), &format!("VACUUM INTO '{}'", file.display()));
    sql(
        &file,
        &format!(
            "PRAGMA secure_delete = OFF;
             INSERT INTO memories VALUES ('t', 'm', 's', 999, 'default', '', '', 1, 1, '{MARK}', '{}');
             DELETE FROM memories WHERE id = 'm'",
            MARK.repeat(2_000)
        ),
    );
    assert!(holds(folder.path(), MARK));

    let database = format!("sqlite://{}", file.display());
    let _berth = Launch::orchestrator_alone().flag("database", database).start().await;
    eventually("the text to go", async || (!holds(folder.path(), MARK)).then_some(())).await;
}
