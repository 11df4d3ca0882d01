//! Records what this version stores, for `tests/blackbox/released.rs` to open with later ones.
//!
//! It writes `sqlite.tar.gz` and `postgres.tar.gz`, or neither if a kind of event or a table has
//! been left out. Each holds:
//!
//! ```text
//! berth.db or berth.sql   the database, as `kill -9` left it
//! sandbox/                the sandbox service's data directory, with its snapshots
//! answers.json            an API key, and what both services answered
//! ```

mod answers;
mod api;
mod database;
mod peers;
mod scenarios;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::ensure;
use berth_tests::model::Model;
use berth_tests::{Launch, Postgres, Service, run};
use clap::Parser;
use serde_json::{Value, json};
use tempfile::TempDir;

use self::api::{Api, VAULT_KEY};

/// Records a database of each engine and a sandbox data directory, with every kind of event
#[derive(Parser)]
struct Args {
    /// Where to put them: tests/released/VERSION
    folder: PathBuf,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let Args { folder } = Args::parse();
    let postgres = Postgres::start().await;
    let (on_sqlite, on_postgres) = tokio::join!(record(None), record(Some(&postgres)));
    let recordings = [("sqlite.tar.gz", on_sqlite?), ("postgres.tar.gz", on_postgres?)];
    fs::create_dir_all(&folder)?;
    for (name, recording) in recordings {
        let archive = folder.join(name);
        let mut tar = Command::new("tar");
        tar.args(["--owner=0", "--group=0", "--numeric-owner", "--sort=name", "-czf"]);
        run(tar.arg(&archive).arg("-C").arg(recording.path()).arg("."));
        println!("{}: {} kB", archive.display(), archive.metadata()?.len() / 1000);
    }
    Ok(())
}

async fn record(postgres: Option<&Postgres>) -> anyhow::Result<TempDir> {
    let folder = TempDir::new()?;
    let data = folder.path().join("sandbox");
    let model = Model::start(peers::script).await;
    let mut node = Launch::sandbox().flag("data-dir", data.display()).start().await;
    let store = data.join("snapshots");
    let mut spare = Launch::sandbox().flag("snapshot-store", store.display()).start().await;
    let mut launch = Launch::orchestrator_alone()
        .model(&model)
        .env("BERTH_SANDBOX", format!("{},{}", node.url(), spare.url()))
        .env("BERTH_VAULT_KEY", VAULT_KEY)
        .flag("sweep-interval", "200ms")
        .flag("idle-ttl", "1s");
    if let Some(postgres) = postgres {
        launch = launch.flag("database", postgres.url());
    }
    let mut berth = launch.start().await;

    let answers = play(&mut berth, &mut node, &mut spare).await;
    let missing = answers::missing_kinds(api::items(&answers["orchestrator"]));
    ensure!(missing.is_empty(), "no session has {}; add a scenario", missing.join(", "));
    fs::write(folder.path().join("answers.json"), format!("{answers:#}\n"))?;
    let empty = save_database(&berth, postgres, folder.path())?;
    ensure!(empty.is_empty(), "there are no rows in {}; add a scenario", empty.join(", "));
    Ok(folder)
}

/// Runs every scenario, kills the services, and returns their last responses.
async fn play(berth: &mut Service, node: &mut Service, spare: &mut Service) -> Value {
    let key = operate(berth, "keys create --tenant default --role admin");
    operate(berth, "keys create --tenant research --role read --note reports");
    operate(berth, "tenants set research --max-sessions 10");
    let (sandboxes, elsewhere) = (&Api::sandbox(node), &Api::sandbox(spare));

    scenarios::expired(&Api::orchestrator(berth, &key)).await;

    let api = &restart(berth, &key, "idle-ttl", "7d").await;
    tokio::join!(scenarios::resources(api), scenarios::moved(api, sandboxes, elsewhere));
    tokio::join!(
        scenarios::files(api),
        scenarios::disturbed(api, sandboxes),
        scenarios::archived(api),
        scenarios::long(api),
        scenarios::parent(api),
        scenarios::round(api),
        scenarios::graded(api),
        scenarios::without_an_image(api),
        scenarios::sandbox_alone(sandboxes),
        scenarios::waiting_for_a_tool(api),
        scenarios::waiting_for_approval(api),
        scenarios::pending_delete(api),
    );

    scenarios::parked(&restart(berth, &key, "idle-timeout", "1s").await).await;

    let api = &restart(berth, &key, "idle-timeout", "30m").await;
    tokio::join!(
        scenarios::awake(api),
        scenarios::in_a_command(api),
        scenarios::in_a_model_call(api),
    );
    let of_sandbox = answers::of_sandbox(sandboxes).await;
    // Either node could otherwise delete a snapshot that has just been listed.
    node.kill();
    spare.kill();
    api.call("DeleteSession", json!({"session_id": "doomed"})).await;
    let of_orchestrator = answers::of_orchestrator(api).await;
    berth.kill();
    json!({"key": key, "orchestrator": of_orchestrator, "sandbox": of_sandbox})
}

fn operate(berth: &Service, command: &str) -> String {
    let database = berth.flag("database").expect("the harness names one");
    run(berth.sibling().args(command.split(' ')).args(["--database", database]))
}

async fn restart(berth: &mut Service, key: &str, flag: &str, value: &str) -> Api {
    berth.terminate().await;
    berth.set_flag(flag, value);
    berth.restart().await;
    Api::orchestrator(berth, key)
}

fn save_database(
    berth: &Service,
    postgres: Option<&Postgres>,
    folder: &Path,
) -> anyhow::Result<Vec<String>> {
    match postgres {
        Some(postgres) => database::save_postgres(postgres, folder),
        None => database::save_sqlite(&berth.data_dir().join("berth.db"), folder),
    }
}
