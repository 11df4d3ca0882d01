//! Tests memory when its store fails or hangs, and when the orchestrator is killed.

use berth_tests::eventually;
use futures::future::join_all;
use serde_json::json;

use super::*;

on_both_databases!(a_broken_store_fails_no_turn, a_change_that_was_not_yet_logged_is_made_once);

async fn a_broken_store_fails_no_turn(fixture: Fixture) {
    fixture.add("ann", "Likes tea").await;
    fixture.set_profile("ann", "A nurse").await.unwrap();

    fixture.sql("ALTER TABLE memory_counts RENAME TO broken_counts");
    let recalled = fixture.diagnostics("ann", "tea").await;
    assert_eq!(
        (recalled.path(), &*recalled.fallback_reason),
        (RetrievalPath::Recent, "search_failed")
    );
    assert!(recalled.error.contains("memory_counts"), "{recalled:?}");
    assert_eq!(fixture.shown(&["A nurse", "Likes tea"]), ["A nurse", "Likes tea"]);

    fixture.sql("ALTER TABLE memories RENAME TO broken_memories");
    fixture.configure(MemorySettings::default()).await.unwrap();
    let failed = fixture.diagnostics("ann", "tea").await;
    assert_eq!((failed.path(), &*failed.stored_memory_id), (RetrievalPath::Unspecified, ""));
    assert!(failed.error.contains("memories") && failed.has_profile, "{failed:?}");
    for (tool, argument) in [(SEARCH, "query"), (SAVE, "text"), (FORGET, "memory_id")] {
        let (said, is_error) = fixture.call("ann", tool, json!({ argument: "tea" })).await;
        assert!(is_error && said.contains("the database failed"), "{said}");
    }
    let chat = fixture.chat("saves");
    for text in ["tea", " "] {
        let task = format!("!{SAVE} {}", json!({ "text": text }));
        chat.run_with(task_for("ann", &task)).await.unwrap();
    }
    assert_eq!(chat.outcomes().await, [ToolOutcome::Unknown, ToolOutcome::NotRun]);
    assert!(fixture.berth.metrics().await.contains("berth_memory_failures_total"));

    fixture.sql(
        "ALTER TABLE broken_counts RENAME TO memory_counts; ALTER TABLE broken_memories RENAME TO memories",
    );
    let healed = fixture.diagnostics("ann", "tea").await;
    assert_eq!((healed.path(), healed.retrieved, &*healed.error), (RetrievalPath::Search, 1, ""));
}

/// There are more turns than the orchestrator has connections.
#[tokio::test]
async fn a_store_that_hangs_times_out_and_leaves_connections_for_the_log() {
    let fixture = Fixture::start(Some(Postgres::start().await)).await;
    fixture.sql(
        "DROP TABLE profiles;
         CREATE VIEW profiles AS SELECT 'default' AS tenant, 'ann' AS identity, '' AS text FROM pg_sleep(600)",
    );
    for recalled in join_all((0..20).map(|_| fixture.diagnostics("ann", "Hi"))).await {
        assert_eq!(recalled.error, "the memory store did not answer within 5s");
    }
    let asleep = "SELECT COUNT(*) <= 4 FROM pg_stat_activity WHERE wait_event = 'PgSleep'";
    assert_eq!(fixture.postgres.as_ref().unwrap().query(asleep), "t");
}

async fn a_change_that_was_not_yet_logged_is_made_once(mut fixture: Fixture) {
    let save = format!("!{SAVE} {}", json!({ "text": "Likes tea" }));
    let (answer, saved) = kill_at(&mut fixture, "saving", &save, 1).await;
    assert_eq!(answer.output, format!("Saved as {}.", saved[0].memory_id));

    let forget = format!("!{FORGET} {}", json!({ "memory_id": saved[0].memory_id }));
    let (answer, _) = kill_at(&mut fixture, "forgetting", &forget, 0).await;
    assert_eq!(answer.output, format!("Forgot {}.", saved[0].memory_id));

    fixture.configure(MemorySettings::default()).await.unwrap();
    let (answer, saved) = kill_at(&mut fixture, "summing-up", "Hi", 1).await;
    assert_eq!(answer.memory.unwrap().stored_memory_id, saved[0].memory_id);
}

/// Blocks writes to the event log once there are `count` memories, then kills the orchestrator.
/// Returns the turn's answer and the memories, which must not have changed since the kill.
async fn kill_at(
    fixture: &mut Fixture,
    session_id: &str,
    task: &str,
    count: usize,
) -> (RunTaskResponse, Vec<Memory>) {
    let reached = format!("(SELECT COUNT(*) FROM memories) = {count}");
    let (block, unblock) = match fixture.postgres {
        Some(_) => (
            format!(
                "CREATE FUNCTION block() RETURNS trigger LANGUAGE plpgsql
                 AS $$ BEGIN IF {reached} THEN RAISE 'blocked'; END IF; RETURN new; END $$;
                 CREATE TRIGGER block BEFORE INSERT ON events FOR EACH ROW EXECUTE FUNCTION block()"
            ),
            "DROP FUNCTION block CASCADE",
        ),
        None => (
            format!(
                "CREATE TRIGGER block BEFORE INSERT ON events WHEN {reached}
                 BEGIN SELECT RAISE(ABORT, 'blocked'); END"
            ),
            "DROP TRIGGER block",
        ),
    };
    fixture.sql(&block);
    let request = RunTaskRequest { request_id: "once".into(), ..task_for("ann", task) };
    let (chat, first) = (fixture.chat(session_id), request.clone());
    let caller = tokio::spawn(async move { chat.run_with(first).await });
    let memories = eventually("the change", async || {
        fixture.list(listing("ann", "")).await.ok().filter(|memories| memories.len() == count)
    })
    .await;

    fixture.berth.kill();
    assert!(caller.await.unwrap().is_err());
    fixture.sql(unblock);
    fixture.berth.restart().await;

    let answer = fixture.chat(session_id).run_with(request).await.unwrap();
    assert!(answer.success, "{answer:?}");
    assert_eq!(fixture.list(listing("ann", "")).await.unwrap(), memories);
    (answer, memories)
}
