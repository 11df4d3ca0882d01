//! Tests that deleted data is erased from SQLite's files.

use std::path::PathBuf;

use berth_api::v1::event::Kind;
use berth_api::v1::{Event, NoticeAdded, SessionCreated};
use berth_machine::Time;
use berth_tests::eventually;
use sqlx::{Connection, Executor};
use tempfile::TempDir;

use crate::ids::SessionKey;
use crate::store::{Database, Error, Store, log};

struct Fixture {
    store: Store,
    path: PathBuf,
    _folder: TempDir,
}

impl Fixture {
    async fn open() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("berth.db");
        let database = Database::open(&format!("sqlite://{}", path.display())).await.unwrap();
        database.lock().await.unwrap();
        Self { store: Store::new(database), path, _folder: folder }
    }

    async fn create(&self, name: &str) -> SessionKey {
        let created = SessionCreated { session_id: name.into(), ..Default::default() };
        let created =
            self.store.sessions().create(&"t".into(), created, String::new(), Time(0)).await;
        created.unwrap().unwrap().key
    }

    /// For each pair, appends to the session an event that repeats its marker that many times.
    async fn append(&self, first_sequence: i64, events: Vec<(SessionKey, usize)>) {
        let appended = self.store.database().write(move |tx| {
            Box::pin(async move {
                for ((session, markers), sequence) in events.iter().zip(first_sequence..) {
                    let text = marker(session).repeat(*markers);
                    let kind = Some(Kind::NoticeAdded(NoticeAdded { text, ..Default::default() }));
                    log::insert(tx, session, &[Event { sequence, kind, ..Default::default() }])
                        .await?;
                }
                Ok(())
            })
        });
        appended.await.unwrap();
    }

    /// Reads through the descriptor that is never closed, which keeps SQLite's locks.
    fn files_contain(&self, session: &SessionKey) -> bool {
        let files = self.store.database().files.as_ref().unwrap();
        let mut bytes = vec![0; files.main.metadata().unwrap().len() as usize];
        drop(std::os::unix::fs::FileExt::read_at(files.main, &mut bytes, 0));
        bytes.extend(std::fs::read(&files.wal).unwrap());
        aho_corasick::AhoCorasick::new([marker(session)]).unwrap().is_match(&bytes)
    }
}

fn marker(session: &SessionKey) -> String {
    format!("<MARK {}>", session.name)
}

/// Each delete moves the other sessions' rows between pages, which is what leaves copies in gaps.
#[tokio::test(flavor = "multi_thread")]
async fn deleting_sessions_that_share_pages_leaves_no_copy_and_keeps_other_data() {
    let fixture = Fixture::open().await;
    let mut random = fastrand::Rng::with_seed(1);
    let mut sessions = Vec::new();
    for name in 0..20 {
        sessions.push(fixture.create(&name.to_string()).await);
    }
    let mut event =
        || (sessions[random.usize(..20)].clone(), [3, 6, 12, 30, 120, 540][random.usize(..6)]);
    fixture.append(2, Vec::from_iter((0..3_000).map(|_| event()))).await;

    let busy = fixture.create("busy").await;
    let mut written = 0;
    let writing = async {
        loop {
            fixture.append(2 + written, vec![(busy.clone(), 20)]).await;
            written += 1;
        }
    };
    let deleting = async {
        for session in &sessions {
            assert!(fixture.files_contain(session));
            fixture.store.sessions().delete(session).await.unwrap();
            assert!(!fixture.files_contain(session), "{}", session.name);
        }
    };
    tokio::select! { () = writing => {}, () = deleting => {} }

    let mut texts = Vec::new();
    let read = |event: &Event| match &event.kind {
        Some(Kind::NoticeAdded(notice)) => texts.push(notice.text.clone()),
        kind => panic!("{kind:?}"),
    };
    fixture.store.log().replay(&busy.id, 1, read).await.unwrap();
    assert!(
        texts.len() as i64 >= written && texts.iter().all(|it| *it == marker(&busy).repeat(20))
    );
    let verdict = sqlx::query_scalar::<_, String>("PRAGMA integrity_check");
    assert_eq!(verdict.fetch_one(fixture.store.database().reader()).await.unwrap(), "ok");
}

#[tokio::test]
async fn maintenance_finishes_an_interrupted_delete_and_frees_its_space() {
    let fixture = Fixture::open().await;
    let session = fixture.create("a").await;
    fixture.append(2, vec![(session.clone(), 100_000); 10]).await;
    fixture.store.sessions().hide(&session).await.unwrap();
    assert!(matches!(fixture.store.sessions().summary(&session.id).await, Err(Error::NoSession)));
    assert!(matches!(fixture.store.log().events(&session.id, 0, 1).await, Err(Error::NoSession)));
    let same_name = fixture.create("a").await;
    assert!(fixture.files_contain(&session));

    let _maintenance = fixture.store.maintenance().start().await;
    eventually("the purge", async || (!fixture.files_contain(&session)).then_some(())).await;
    assert!(fixture.path.metadata().unwrap().len() < 1 << 20);
    fixture.store.sessions().summary(&same_name.id).await.unwrap();
}

#[tokio::test]
async fn a_long_read_delays_the_scrub_but_not_the_delete_or_other_writes() {
    let fixture = Fixture::open().await;
    let session = fixture.create("a").await;
    fixture.append(2, vec![(session.clone(), 10)]).await;
    let mut reader = fixture.store.database().pool.acquire().await.unwrap();
    let mut reading = reader.begin().await.unwrap();
    reading.execute("SELECT COUNT(*) FROM events").await.unwrap();

    let _maintenance = fixture.store.maintenance().start().await;
    fixture.store.sessions().delete(&session).await.unwrap();
    fixture.create("b").await;
    assert!(fixture.files_contain(&session));
    reading.rollback().await.unwrap();
    eventually("the scrub", async || (!fixture.files_contain(&session)).then_some(())).await;
}
