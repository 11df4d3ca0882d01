//! One suite, run on SQLite and on PostgreSQL.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use berth_api::v1::event::Kind;
use berth_api::v1::*;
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
    ($($case:ident),* $(,)?) => {
        const CASES: &[(&str, Case)] = &[$((stringify!($case), |store| $case(store).boxed_local())),*];
    };
}

suite![
    a_new_holder_fences_the_old_one,
    a_commit_on_a_stale_head_changes_nothing,
    a_lease_lasts_as_long_as_its_heartbeat,
    a_holder_reclaims_its_session_though_the_row_is_locked,
    a_command_is_stored_once_and_keeps_its_session_held,
    a_message_is_refused_rather_than_dropped_later,
    a_job_that_fails_or_panics_is_undone_alone,
    a_page_of_events_is_bounded_in_bytes,
    a_long_replay_has_each_event_once,
    a_blob_goes_with_its_last_session,
    what_a_session_lets_go_of_is_listed_for_removal,
    the_turn_feed_skips_nothing_that_commits_late,
    a_session_from_a_newer_version_is_left_alone,
    every_write_keeps_older_versions_off_the_session,
    an_event_of_an_unknown_kind_is_never_skipped,
    a_session_of_many_batches_is_deleted_whole,
    quotas_hold_under_a_race,
    sweeps_find_only_the_idle_oldest_first,
    definitions_and_keys_are_kept_by_tenant,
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

/// A new session with one unread command, held by the replica `one`.
async fn held(store: &Store, name: &str) -> Lease {
    let session = create(store, name).await;
    enqueue(store, &session, "first", Command::Interrupt(Interrupt::default())).await.unwrap();
    claim(store, &session, "one").await.unwrap()
}

/// Appends `kinds` after the event `head`, and keeps the session busy.
fn after(head: i64, kinds: impl IntoIterator<Item = Kind>) -> Commit {
    let event = |(kind, sequence)| Event { sequence, time: None, kind: Some(kind) };
    let events: Arc<[Event]> = kinds.into_iter().zip(head + 1..).map(event).collect();
    let summary = Session { last_sequence: head + events.len() as i64, ..Default::default() };
    Commit {
        events,
        taken: Vec::new(),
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
async fn hold(store: &Store, sql: &'static str) -> oneshot::Sender<()> {
    let ((release, released), (begin, begun)) = (oneshot::channel(), oneshot::channel());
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

async fn a_new_holder_fences_the_old_one(store: Store) {
    let mut old = held(&store, "a").await;
    store.leases().resign(&"one".into()).await.unwrap();
    let mut new = claim(&store, &old.session, "two").await.unwrap();
    assert!(new.epoch > old.epoch);
    let stale =
        store.log().commit(&mut old, Commit { taken: taken(1), ..after(1, [notice("old")]) }).await;
    assert!(matches!(stale, Err(Error::Fenced)), "{stale:?}");
    assert!(matches!(store.inbox().unread(&old).await, Err(Error::Fenced)));
    assert_eq!(store.inbox().unread(&new).await.unwrap().len(), 1);

    store.log().commit(&mut new, after(1, [notice("new")])).await.unwrap();
    assert_eq!(
        store.log().events(&new.session.id, 1, 9).await.unwrap()[0].kind,
        Some(notice("new"))
    );
    store.sessions().delete(&new.session).await.unwrap();
    assert!(matches!(store.log().commit(&mut new, after(2, [])).await, Err(Error::Fenced)));
}

async fn a_commit_on_a_stale_head_changes_nothing(store: Store) {
    let mut lease = held(&store, "a").await;
    store.log().commit(&mut lease, after(1, [notice("once")])).await.unwrap();
    for head in [1, 3] {
        let stale = store.log().commit(&mut lease, after(head, [notice("twice")])).await;
        assert!(matches!(stale, Err(Error::Fenced)), "{stale:?}");
    }
    assert_eq!(count(&store, "events").await, 2);
}

async fn a_lease_lasts_as_long_as_its_heartbeat(store: Store) {
    let session = held(&store, "a").await.session;
    let offered = async || store.leases().sessions_with_work(&"two".into(), 9).await.unwrap();
    assert_eq!((offered().await, claim(&store, &session, "two").await), (vec![], None));
    store.leases().heartbeat(&"one".into(), Duration::from_millis(20)).await.unwrap();
    eventually("the lease to run out", async || offered().await.pop()).await;
    assert_eq!(claim(&store, &session, "one with no heartbeat").await, None);

    store.leases().heartbeat(&"three".into(), HOUR).await.unwrap();
    let (two, three) =
        tokio::join!(claim(&store, &session, "two"), claim(&store, &session, "three"));
    assert!(two.is_some() != three.is_some(), "{two:?} {three:?}");
}

async fn a_holder_reclaims_its_session_though_the_row_is_locked(store: Store) {
    let session = held(&store, "a").await.session;
    let lock = hold(&store, "UPDATE sessions SET head = head").await;
    let unlock = tokio::time::sleep(Duration::from_millis(200)).map(|()| drop(lock));
    assert!(tokio::join!(claim(&store, &session, "one"), unlock).0.is_some());
}

async fn a_command_is_stored_once_and_keeps_its_session_held(store: Store) {
    let mut lease = held(&store, "a").await;
    let session = lease.session.clone();
    let repeats = join_all((0..8).map(|_| enqueue(&store, &session, "first", message()))).await;
    assert!(repeats.iter().all(Result::is_ok), "{repeats:?}");
    assert_eq!(store.inbox().unread(&lease).await.unwrap().len(), 2, "each kind has its own ids");

    let idle = |position| Commit { taken: taken(position), busy: false, ..after(1, []) };
    let committed = store.log().commit(&mut lease, idle(1)).await.unwrap();
    assert_eq!(committed, Committed { released: false, has_commands: true, removals: Vec::new() });
    let committed = store.log().commit(&mut lease, idle(2)).await.unwrap();
    assert_eq!(committed, Committed { released: true, has_commands: false, removals: Vec::new() });
    enqueue(&store, &session, "first", message()).await.unwrap();
    assert_eq!(claim(&store, &session, "one").await, None);
}

async fn a_message_is_refused_rather_than_dropped_later(store: Store) {
    let mut lease = held(&store, "a").await;
    let session = lease.session.clone();
    enqueue(&store, &session, "close", Command::Archive(Archive {})).await.unwrap();
    assert!(matches!(enqueue(&store, &session, "m", message()).await, Err(Error::Closing)));
    let mut closed = Commit { taken: taken(2), ..after(1, []) };
    closed.summary.set_state(SessionState::Archived);
    store.log().commit(&mut lease, closed).await.unwrap();
    assert!(matches!(enqueue(&store, &session, "m", message()).await, Err(Error::Closed)));
    assert_eq!(
        store.inbox().receipt(&Ticket::of_message(&session, "m".into())).await.unwrap(),
        None
    );
}

/// Writes a row, then runs `sql`.
async fn insert_then(store: &Store, name: &'static str, sql: &'static str) -> Result<()> {
    store
        .db
        .write(move |tx| {
            Box::pin(async move {
                tenants::lock(tx, &name.into()).await?;
                assert_ne!(sql, "panic", "on purpose");
                tx.execute(sql).await?;
                Ok(())
            })
        })
        .await
}

async fn tenant_names(store: &Store) -> Vec<String> {
    store.tenants().list().await.unwrap().into_iter().map(|(name, _)| name.to_string()).collect()
}

async fn a_job_that_fails_or_panics_is_undone_alone(store: Store) {
    // On SQLite the jobs queue behind this one, and so are committed as one group.
    let blocker = hold(&store, "SELECT 1").await;
    let jobs = [("a", "SELECT 1"), ("b", "SELECT nonsense"), ("c", "panic"), ("d", "SELECT 1")];
    let jobs = join_all(jobs.map(|(name, sql)| insert_then(&store, name, sql)));
    let (results, ()) = tokio::join!(biased; jobs, async { drop(blocker) });
    assert_eq!(Vec::from_iter(results.iter().map(Result::is_ok)), [true, false, false, true]);
    assert_eq!(tenant_names(&store).await, ["a", "d"]);
}

#[tokio::test]
async fn a_full_sqlite_file_acknowledges_only_what_it_kept_and_heals() {
    let folder = tempfile::tempdir().unwrap();
    let store = open(&format!("sqlite://{}/berth.db", folder.path().display())).await;
    let blocker = hold(&store, "SELECT 1").await;
    let overflow =
        "PRAGMA max_page_count = 1; INSERT INTO blobs VALUES ('t', 'h', zeroblob(1000000))";
    let jobs = [("a", "SELECT 1"), ("b", overflow), ("c", "SELECT 1")];
    let written = join_all(jobs.map(|(name, sql)| insert_then(&store, name, sql)));
    let (results, ()) = tokio::join!(biased; written, async { drop(blocker) });
    assert!(
        results[1].as_ref().is_err_and(|error| error.to_string().contains("full")),
        "{results:?}"
    );
    let acknowledged = jobs.iter().zip(&results).filter(|(_, result)| result.is_ok());
    assert_eq!(
        tenant_names(&store).await,
        Vec::from_iter(acknowledged.map(|((name, _), _)| *name))
    );
    insert_then(&store, "d", "SELECT 1").await.unwrap();
}

async fn a_page_of_events_is_bounded_in_bytes(store: Store) {
    let mut lease = held(&store, "a").await;
    let sizes = [1 << 20, 1 << 20, 4 << 20, 1, 1, 1];
    store
        .log()
        .commit(&mut lease, after(1, sizes.map(|size| notice(&"x".repeat(size)))))
        .await
        .unwrap();
    let (id, mut lengths) = (&lease.session.id, Vec::new());
    for (after, limit) in [(0, 9), (3, 9), (4, 9), (4, 2), (7, 9), (i64::MAX, 9)] {
        lengths.push(store.log().events(id, after, limit).await.unwrap().len());
    }
    assert_eq!(lengths, [3, 1, 3, 2, 0, 0]);
    let mut replayed = Vec::new();
    store.log().replay(id, 0, |event| replayed.push(event.sequence)).await.unwrap();
    assert_eq!(replayed, Vec::from_iter(1..=7));
}

async fn a_long_replay_has_each_event_once(store: Store) {
    let mut lease = held(&store, "a").await;
    store.log().commit(&mut lease, after(1, (0..2_048).map(|_| notice("x")))).await.unwrap();
    for start in [0, 1, 2, 1_025, 2_049] {
        let mut replayed = Vec::new();
        store
            .log()
            .replay(&lease.session.id, start, |event| replayed.push(event.sequence))
            .await
            .unwrap();
        assert_eq!(replayed, Vec::from_iter(start + 1..=2_049));
    }
}

async fn a_blob_goes_with_its_last_session(store: Store) {
    let sessions = join_all(["a", "b", "c"].map(|name| create(&store, name))).await;
    let [a, b, c] = &sessions[..] else { unreachable!() };
    let own = store.blobs().put(a, "own".into()).await.unwrap();
    let shared =
        join_all([a, b, c].map(|session| store.blobs().put(session, "shared".into()))).await;
    assert_eq!(
        (count(&store, "blobs").await, store.blobs().get(&b.id, &own).await.unwrap()),
        (2, None)
    );

    store.sessions().delete(a).await.unwrap();
    assert!(matches!(store.blobs().put(a, "late".into()).await, Err(Error::NoSession)));
    let kept = store.blobs().get(&b.id, shared[0].as_ref().unwrap()).await.unwrap();
    assert_eq!((count(&store, "blobs").await, kept), (1, Some("shared".into())));
    tokio::try_join!(store.sessions().delete(b), store.sessions().delete(c)).unwrap();
    for table in ["blobs", "blob_uses", "events", "sessions"] {
        assert_eq!(count(&store, table).await, 0, "{table}");
    }
}

async fn what_a_session_lets_go_of_is_listed_for_removal(store: Store) {
    let mut lease = held(&store, "a").await;
    let checkpoint = |(id, error): (&str, &str)| {
        let started = CheckpointStarted {
            snapshot_id: id.into(),
            snapshot_store_id: "store".into(),
            ..Default::default()
        };
        let finished = CheckpointFinished {
            snapshot_id: id.into(),
            error: error.into(),
            ..Default::default()
        };
        [Kind::CheckpointStarted(started), Kind::CheckpointFinished(finished)]
    };
    let released = |(id, reason): (&str, ReleaseReason)| {
        Kind::SandboxReleased(SandboxReleased {
            reason: reason.into(),
            node: "n".into(),
            sandbox_id: id.into(),
        })
    };
    let checkpoints = [("1", ""), ("2", ""), ("3", ""), ("4", "failed")].map(checkpoint).concat();
    let sandboxes =
        [("saved", ReleaseReason::Saved), ("lost", ReleaseReason::Abandoned)].map(released);
    let mut commit = after(1, checkpoints.into_iter().chain(sandboxes));
    commit.summary.sandbox =
        Some(SessionSandbox { node: "n".into(), sandbox_id: "last".into(), running: true });
    store.log().commit(&mut lease, commit).await.unwrap();
    let listed = async || store.cleanup().pending_removals("", 9).await.unwrap();
    let names =
        |removals: Vec<Removal>| Vec::from_iter(removals.into_iter().map(|removal| removal.name));
    assert_eq!(names(listed().await), ["1", "4", "saved"]);
    assert!(
        store.cleanup().is_sandbox_claimed("last").await.unwrap()
            && !store.cleanup().is_sandbox_claimed("lost").await.unwrap()
    );

    for removal in listed().await {
        store.cleanup().finish_removal(removal).await.unwrap();
    }
    assert_eq!(store.sessions().delete(&lease.session).await.unwrap().len(), 4);
    assert_eq!(names(listed().await), ["2", "3", "last", "lost"]);
}

async fn the_turn_feed_skips_nothing_that_commits_late(store: Store) {
    let writers = (0..8).map(async |session| {
        let mut lease = held(&store, &session.to_string()).await;
        for turn in 1..=10 {
            // What follows a turn's end keeps its transaction open for a varying time.
            let ended = Kind::TurnEnded(TurnResult { turn, ..Default::default() });
            let head = store.sessions().summary(&lease.session.id).await.unwrap().last_sequence;
            let later = (0..session).map(|_| Kind::MessageSteered(MessageSteered::default()));
            store
                .log()
                .commit(&mut lease, after(head, [ended].into_iter().chain(later)))
                .await
                .unwrap();
        }
    });
    let reader = async {
        let (mut position, mut last_turns) = (0, [0; 8]);
        while position < 80 {
            for ended in store.turns().ended(&tenant(), position).await.unwrap() {
                let last = &mut last_turns[ended.session_name.parse::<usize>().unwrap()];
                (position, *last) = (position + 1, *last + 1);
                assert_eq!((ended.position, ended.result.turn), (position, *last));
            }
        }
    };
    tokio::join!(join_all(writers), reader);
    assert_eq!(store.turns().last_position(&tenant()).await.unwrap(), 80);
    assert_eq!(store.turns().ended(&"other".into(), 0).await.unwrap(), []);
}

async fn a_session_from_a_newer_version_is_left_alone(store: Store) {
    let (mut lease, _idle) = (held(&store, "busy").await, create(&store, "idle").await);
    let busy = lease.session.clone();
    store.log().commit(&mut lease, after(1, [])).await.unwrap();
    store.leases().resign(&"one".into()).await.unwrap();
    let noticed = async || {
        let expired =
            store.sweeps().candidates(&Sweep::Expire { idle_since: Time(1) }, None, 9).await;
        [
            expired.unwrap().len(),
            store.leases().sessions_with_work(&"two".into(), 9).await.unwrap().len(),
        ]
    };
    assert_eq!(noticed().await, [1, 1]);
    store.database().pool.execute("UPDATE sessions SET min_reader = min_reader + 1").await.unwrap();
    assert_eq!((noticed().await, claim(&store, &busy, "two").await), ([0, 0], None));
    assert!(matches!(enqueue(&store, &busy, "m", message()).await, Err(Error::TooNew)));
    assert!(matches!(store.sessions().delete(&busy).await, Err(Error::TooNew)));
    // First as a step that changes no index, then as one that does.
    for _ in 0..2 {
        let commit = store.log().commit(&mut lease, after(1, [notice("late")])).await;
        assert!(matches!(commit, Err(Error::Fenced)), "{commit:?}");
    }
    assert!(matches!(store.log().events(&busy.id, 0, 9).await, Err(Error::TooNew)));
    assert!(matches!(fork(&store, &busy, "fork").await, Err(Error::TooNew)));
    let child = store.sessions().create_subagent(&busy, SessionCreated::default(), Time(0)).await;
    assert!(matches!(child, Err(Error::TooNew)));
}

async fn fork(store: &Store, source: &SessionKey, name: &str) -> Result<SessionKey> {
    let created = SessionCreated { session_id: name.into(), ..Default::default() };
    let through = store.sessions().summary(&source.id).await?.last_sequence;
    let forked = SessionForked::default();
    let fork =
        store.sessions().fork(source, created, String::new(), through, forked, Time(0)).await;
    Ok(fork?.unwrap().key)
}

async fn every_write_keeps_older_versions_off_the_session(store: Store) {
    let age =
        async || store.database().pool.execute("UPDATE sessions SET min_reader = 1").await.unwrap();
    let raised = async || count(&store, &format!("sessions WHERE min_reader = {READER}")).await;
    let mut lease = held(&store, "a").await;
    let session = lease.session.clone();
    for head in [1, 2] {
        age().await;
        store.log().commit(&mut lease, after(head, [notice("new")])).await.unwrap();
        assert_eq!(raised().await, 1);
    }

    // The holder is now an older version, which must not get to read the command.
    age().await;
    enqueue(&store, &session, "m", message()).await.unwrap();
    assert_eq!(raised().await, 1);
    assert!(matches!(store.log().commit(&mut lease, after(3, [])).await, Err(Error::Fenced)));

    age().await;
    claim(&store, &session, "two").await.unwrap();
    assert_eq!(raised().await, 1);

    age().await;
    fork(&store, &session, "fork").await.unwrap();
    store.sessions().create_subagent(&session, SessionCreated::default(), Time(0)).await.unwrap();
    assert_eq!(raised().await, 2);
}

async fn an_event_of_an_unknown_kind_is_never_skipped(store: Store) {
    let mut lease = held(&store, "a").await;
    let session = lease.session.clone();
    store.log().commit(&mut lease, after(1, [notice("a"), notice("b")])).await.unwrap();
    let mut body = prost::Message::encode_to_vec(&Event { sequence: 2, time: None, kind: None });
    prost::encoding::string::encode(9_999, &"from the future".into(), &mut body);
    let replace = sqlx::query("UPDATE events SET body = $1 WHERE sequence = 2").bind(body);
    replace.execute(&store.database().pool).await.unwrap();

    assert!(matches!(store.log().events(&session.id, 0, 9).await, Err(Error::TooNew)));
    assert!(matches!(store.log().replay(&session.id, 0, |_| {}).await, Err(Error::TooNew)));
    assert!(matches!(fork(&store, &session, "fork").await, Err(Error::TooNew)));
}

async fn a_session_of_many_batches_is_deleted_whole(store: Store) {
    let mut lease = held(&store, "a").await;
    let large = (0..3).map(|_| notice(&"x".repeat(3 << 20)));
    let events = (0..1_100).map(|_| notice("x")).chain(large);
    store.log().commit(&mut lease, after(1, events)).await.unwrap();
    for byte in 0..3 {
        store.blobs().put(&lease.session, vec![byte; 3 << 20].into()).await.unwrap();
    }
    store.sessions().delete(&lease.session).await.unwrap();
    for table in ["blobs", "events", "inbox", "sessions"] {
        assert_eq!(count(&store, table).await, 0, "{table}");
    }
}

async fn quotas_hold_under_a_race(store: Store) {
    let quota = Quota { max_sessions: 5, max_running_sessions: 2, ..Default::default() };
    store.tenants().set_quota(&tenant(), quota).await.unwrap();
    let created =
        join_all((0..12).map(async |name| try_create(&store, &name.to_string(), 0).await));
    let sessions = Vec::from_iter(created.await.into_iter().flatten());
    assert_eq!(sessions.len(), 5);

    // Other commands neither count as a turn nor let one in uncounted.
    for session in &sessions {
        enqueue(&store, session, "i", Command::Interrupt(Interrupt::default())).await.unwrap();
    }
    let sent =
        join_all(sessions.iter().map(|session| enqueue(&store, session, "m", message()))).await;
    assert_eq!(sent.iter().flatten().count(), 2, "{sent:?}");
}

async fn sweeps_find_only_the_idle_oldest_first(store: Store) {
    for (name, time) in [("recent", 9), ("older", 2), ("oldest", 1), ("as-old", 2)] {
        try_create(&store, name, time).await.unwrap();
    }
    held(&store, "busy").await;
    let (sweep, mut last, mut found) = (Sweep::Expire { idle_since: Time(5) }, None, Vec::new());
    while let Some(next) = store.sweeps().candidates(&sweep, last.as_ref(), 1).await.unwrap().pop()
    {
        found.push(next.session.name.to_string());
        last = Some(next);
    }
    assert_eq!(found, ["oldest", "older", "as-old"]);
    for sweep in [Sweep::Park { idle_since: Time(5), node: None }, Sweep::Move { node: "n".into() }]
    {
        assert_eq!(store.sweeps().candidates(&sweep, None, 9).await.unwrap(), []);
    }
}

async fn definitions_and_keys_are_kept_by_tenant(store: Store) {
    let (ours, theirs) = (tenant(), Tenant::from("other"));
    let saves = (0..4).map(|n: u8| {
        let agent =
            Agent { agent_id: "a".into(), description: n.to_string(), ..Default::default() };
        store.definitions().save(&ours, agent, Save::OverAnything, Time(0))
    });
    assert!(join_all(saves).await.iter().all(Result::is_ok));
    let listed = store.agents().list(&ours, "", 9).await.unwrap();
    assert_eq!(Vec::from_iter(listed.iter().map(|agent| agent.version)), [4]);
    assert_eq!(store.agents().get(&ours, "a", 2).await.unwrap().unwrap().version, 2);
    assert_eq!(store.environments().get(&ours, "a", 0).await.unwrap(), None);
    assert!(!store.agents().delete(&theirs, "a").await.unwrap());

    let (id, secret) = store.api_keys().create(&theirs, Role::Run, "", Time(1)).await.unwrap();
    assert!(
        store.api_keys().revoke(&id, Time(2)).await.unwrap()
            && store.api_keys().any_exist().await.unwrap()
    );
    let key = store.api_keys().find(&secret).await.unwrap().unwrap();
    assert_eq!((key.tenant, key.role, key.revoked), (theirs, Role::Run, true));
    assert_eq!(store.api_keys().find(&id).await.unwrap(), None);
}
