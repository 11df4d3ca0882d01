//! The store's tests, with a file for each handle, and the helpers that they share.
//!
//! Each case in `suite!` gets an empty database, once on SQLite and once on PostgreSQL. The cases
//! run from one test for each database, so that PostgreSQL starts only once.

mod api_keys;
mod blobs;
mod cleanup;
mod credentials;
mod database;
mod definitions;
mod files;
mod grants;
mod inbox;
mod leases;
mod log;
mod sessions;
mod sweeps;
mod tenants;
mod turns;
mod usage;
mod versions;

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use berth_api::v1::event::Kind;
use berth_api::v1::*;
use berth_machine::driver::Taken;
use berth_machine::{Archive, Command, Interrupt, SendMessage, Time};
use berth_tests::{Postgres, eventually};
use futures::FutureExt;
use futures::future::{LocalBoxFuture, join_all};
use sqlx::{AssertSqlSafe, Executor};
use tokio::sync::oneshot;

use super::{Role, *};
use crate::ids::{ReplicaId, SessionKey, Tenant};

const HOUR: Duration = Duration::from_secs(3_600);

type Case = fn(Store) -> LocalBoxFuture<'static, ()>;

macro_rules! suite {
    ($($case:path),* $(,)?) => {
        const CASES: &[(&str, Case)] = &[$((stringify!($case), |store| $case(store).boxed_local())),*];
    };
}

suite![
    leases::a_new_claim_fences_the_old_lease,
    leases::a_lease_lasts_as_long_as_its_heartbeat,
    leases::the_owner_can_claim_again_while_the_row_is_locked,
    log::a_commit_on_a_stale_head_changes_nothing,
    log::a_page_of_events_is_bounded_in_bytes,
    log::a_long_replay_has_each_event_once,
    inbox::a_command_is_stored_once_and_keeps_the_lease_until_taken,
    inbox::a_closing_or_closed_session_refuses_messages,
    database::only_the_job_that_fails_or_panics_is_rolled_back,
    blobs::a_blob_is_deleted_with_its_last_session,
    files::content_lasts_while_it_has_a_name_or_a_session,
    cleanup::unused_sandboxes_and_snapshots_are_listed_for_removal,
    cleanup::a_turns_progress_takes_the_place_of_no_other_checkpoint,
    cleanup::a_checkpoint_counts_the_data_that_it_keeps_from_a_turns_progress,
    turns::the_turn_feed_skips_nothing_that_commits_late,
    usage::usage_is_grouped_and_filtered_and_outlives_its_session,
    usage::nonsense_from_a_provider_fails_no_commit,
    usage::older_calls_are_counted_once_and_not_again_in_a_fork,
    versions::a_session_from_a_newer_version_is_neither_read_nor_changed,
    versions::every_write_locks_out_older_versions,
    versions::an_event_of_an_unknown_kind_is_never_skipped,
    sessions::a_session_larger_than_a_batch_is_fully_deleted,
    sessions::a_session_with_an_unread_message_is_running,
    sessions::the_index_of_labels_follows_an_update,
    tenants::quotas_hold_under_a_race,
    sweeps::a_sweep_finds_only_idle_sessions_oldest_first,
    definitions::a_definition_from_an_earlier_release_gets_the_time_of_its_first_version,
    definitions::definitions_are_versioned_and_separate_by_kind_and_tenant,
    api_keys::a_revoked_key_is_still_found_and_counted,
    credentials::a_secret_from_an_older_replica_is_read_and_deleted_without_a_credential,
    grants::one_attempt_at_a_time_may_refresh_a_version,
    grants::late_tokens_are_kept_unless_the_grant_was_replaced_or_removed,
];

async fn open(url: &str) -> Store {
    let store = Store::new(Database::open(url).await.unwrap());
    for replica in ["one", "two"] {
        store.leases().heartbeat(&replica.into(), HOUR).await.unwrap();
    }
    store
}

async fn run_suite(mut empty_database: impl FnMut(usize) -> String) {
    let mut failed: Vec<&str> = Vec::new();
    for (index, (name, case)) in CASES.iter().enumerate() {
        let store = open(&empty_database(index)).await;
        let ran = AssertUnwindSafe(case(store.clone())).catch_unwind().await;
        failed.extend(ran.err().map(|_| *name));
        store.database().pool.close().await;
    }
    assert!(failed.is_empty(), "{failed:#?}");
}

#[tokio::test]
async fn on_sqlite() {
    let folder = tempfile::tempdir().unwrap();
    run_suite(|index| format!("sqlite://{}/a b?/{index}.db", folder.path().display())).await;
}

#[tokio::test]
async fn on_postgresql() {
    let postgres = Postgres::start().await;
    run_suite(|index| {
        postgres.query(&format!("CREATE DATABASE case_{index}"));
        format!("postgres://berth@{}/case_{index}", postgres.address())
    })
    .await;
}

fn tenant() -> Tenant {
    "tenant".into()
}

async fn try_create(store: &Store, name: &str, time: i64) -> Result<SessionKey> {
    let created = SessionCreated { session_id: name.into(), ..Default::default() };
    Ok(store.sessions().create(&tenant(), created, String::new(), Time(time)).await?.unwrap().key)
}

async fn create(store: &Store, name: &str) -> SessionKey {
    try_create(store, name, 0).await.unwrap()
}

async fn enqueue(store: &Store, session: &SessionKey, id: &str, command: Command) -> Result<()> {
    store.inbox().enqueue(&Ticket::new(session, id.into(), &command), &command).await
}

fn message() -> Command {
    Command::Send(SendMessage::default())
}

async fn claim(store: &Store, session: &SessionKey, replica: &str) -> Option<Lease> {
    store.leases().claim(&session.id, &ReplicaId::from(replica)).await.unwrap()
}

/// A new session with one unread command, leased to the replica `one`.
async fn leased_session(store: &Store, name: &str) -> Lease {
    let session = create(store, name).await;
    enqueue(store, &session, "first", Command::Interrupt(Interrupt::default())).await.unwrap();
    claim(store, &session, "one").await.unwrap()
}

/// Appends `kinds` after the event `head`, and keeps the session busy.
fn commit_after(head: i64, kinds: impl IntoIterator<Item = Kind>) -> Commit {
    let event = |(kind, sequence)| Event { sequence, kind: Some(kind), ..Default::default() };
    let events: Arc<[Event]> = kinds.into_iter().zip(head + 1..).map(event).collect();
    let summary = Session { last_sequence: head + events.len() as i64, ..Default::default() };
    Commit {
        events,
        taken: Vec::new(),
        spends: Vec::new(),
        summary,
        busy: true,
        hand_over: false,
        retention: Retention { count: 2, bytes: 100 },
    }
}

fn taken(position: i64) -> Vec<Taken> {
    vec![Taken { position, head: 1, turn: 0, rejection: None }]
}

fn notice(text: &str) -> Kind {
    Kind::NoticeAdded(NoticeAdded { text: text.into(), ..Default::default() })
}

async fn count(store: &Store, table: &str) -> i64 {
    let sql = AssertSqlSafe(format!("SELECT COUNT(*) FROM {table}"));
    sqlx::query_scalar(sql).fetch_one(store.database().reader()).await.unwrap()
}

/// Runs `sql` in a transaction that stays open until the result is dropped.
async fn open_transaction(store: &Store, sql: &'static str) -> oneshot::Sender<()> {
    let (release, released) = oneshot::channel();
    let (begin, begun) = oneshot::channel();
    let db = store.database().clone();
    tokio::spawn(async move {
        db.write(move |tx| {
            Box::pin(async move {
                tx.execute(sql).await?;
                begin.send(()).unwrap();
                Ok(released.await)
            })
        })
        .await
    });
    begun.await.unwrap();
    release
}
