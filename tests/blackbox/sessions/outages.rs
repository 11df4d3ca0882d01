//! Tests a database that is temporarily unwritable or unreachable.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use berth_api::v1::Delivery;
use berth_tests::model::Model;
use berth_tests::{Launch, Postgres, Proxy, binary, eventually, isolated, reason, run};

use super::inbox::waiting;
use super::recovery::{assert_ran_once, running};
use super::{Chat, Stack, obey};

async fn assert_refuses_input(chat: &Chat) {
    let refused = chat.try_send("refused", "Refused", Delivery::NextTurn).await;
    assert_eq!(reason(refused), "DATABASE_UNAVAILABLE");
}

/// A file size limit simulates a full disk, because it needs no privileges.
#[tokio::test]
async fn a_full_disk_refuses_input_loses_nothing_and_recovers() {
    let folder = tempfile::tempdir().unwrap();
    let wrapper = folder.path().join("berth");
    let script = format!("#!/bin/sh\ntrap '' XFSZ\nexec '{}' \"$@\"\n", binary("berth").display());
    // Another process writes the script. If this one did, a child forked by another test could hold
    // the file open and keep it from being executed.
    run(Command::new("sh").args(["-c", "printf %s \"$1\" > \"$0\""]).arg(&wrapper).arg(script));
    std::fs::set_permissions(&wrapper, PermissionsExt::from_mode(0o755)).unwrap();
    let (stack, chat, barrier) = waiting(|launch| launch.program(&wrapper)).await;
    let limit = |bytes: &str| {
        run(Command::new("prlimit")
            .args([format!("--pid={}", stack.berth.pid()), format!("--fsize={bytes}:")]))
    };
    chat.send("Acknowledged").await;

    // The log's file is subject to the limit too, as it would be on the same disk.
    limit("0");
    assert_refuses_input(&chat).await;
    barrier.release();
    assert_refuses_input(&chat).await;
    assert_eq!(chat.get().await.turns, 1, "reading still works");

    limit("unlimited");
    assert_eq!(chat.ask("Healed").await, "Healed");
    assert_eq!(chat.turn(1).await.output, "Half done");
    assert_eq!(stack.model.last_request().user_texts(), ["Wait", "Acknowledged", "Healed"]);
}

#[tokio::test]
async fn a_database_outage_refuses_input_and_the_turn_and_its_caller_survive_it() {
    let mut postgres = Postgres::start().await;
    let stack =
        Stack::with(|launch| launch.flag("database", postgres.url()).flag("lease", "1s")).await;
    let (chat, gate) = running(&stack).await;
    let queued = chat.clone();
    let caller = tokio::spawn(async move { queued.run("Acknowledged").await });
    let received =
        |kind| matches!(kind, berth_api::v1::event::Kind::MessageReceived(_)).then_some(());
    eventually("the task", async || (chat.logged(received).await.len() == 2).then_some(())).await;

    postgres.stop();
    gate.open();
    assert_refuses_input(&chat).await;
    postgres.restart().await;

    assert_eq!(caller.await.unwrap().unwrap().output, "Acknowledged");
    assert_ran_once(&chat).await;
    assert!(!stack.model.last_request().user_texts().contains(&"Refused"));
}

#[tokio::test]
async fn after_a_failover_no_connection_stays_on_the_read_only_server() {
    let (old, new) = tokio::join!(Postgres::start(), Postgres::start());
    let address = Proxy::to(old.address()).await;
    let database = format!("postgres://berth@{}/postgres", address.address());
    let model = Model::start(obey).await;
    let berth = Launch::orchestrator_alone().model(&model).flag("database", database).start().await;
    let chat = Chat::new(&berth, "a");
    chat.ask("Before").await;

    old.query("ALTER SYSTEM SET default_transaction_read_only = on");
    old.query("SELECT pg_reload_conf()");
    let copy = "pg_dump \"$0\" | psql -X --set=ON_ERROR_STOP=1 \"$1\"";
    run(isolated("sh").args(["-c", copy, &old.url(), &new.url()]));
    address.redirect(new.address());

    // The pool's connections, and the one that listens for other replicas.
    let others = "SELECT COUNT(*) FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()";
    eventually("the connections to go", async || (old.query(others) == "0").then_some(())).await;
    assert_eq!(chat.ask("After").await, "After");
    assert_eq!(new.query("SELECT COUNT(*) FROM turns"), "2");
}
