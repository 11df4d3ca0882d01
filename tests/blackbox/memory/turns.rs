//! Tests recall before a turn, the memory tools during it, and the summary after it.

use serde_json::json;

use super::*;

on_both_databases!(
    a_session_keeps_its_identity_and_is_not_told_what_it_knows,
    a_later_session_recalls_what_an_earlier_one_did,
    the_profile_comes_first_and_recent_memories_are_used_when_none_match,
    the_tools_reach_only_the_memories_of_their_own_scope,
    a_session_with_no_user_has_its_own_memories_which_are_deleted_with_it,
);

async fn a_session_with_no_user_has_its_own_memories_which_are_deleted_with_it(fixture: Fixture) {
    fixture.configure(MemorySettings::default()).await.unwrap();
    let (first, second) = (fixture.chat("first"), fixture.chat("second"));
    let summary = first.run("My boat is called Petrel").await.unwrap().memory.unwrap();
    first.ask(&format!("!{SAVE} {}", json!({ "text": "The boat is in Leith" }))).await;
    let search = format!("!{SEARCH} {}", json!({ "query": "boat" }));
    let found = first.ask(&search).await;
    assert!(found.contains("Petrel") && found.contains("Leith"), "{found}");

    second.ask(&search).await;
    let request = fixture.model.last_request().json.to_string();
    assert!(!request.contains("Petrel") && !request.contains("Leith"), "{request}");
    assert_eq!(fixture.texts("", "").await, [""; 0]);

    let correct = async || fixture.update(&summary.stored_memory_id, "A boat").await;
    let identity = correct().await.unwrap().identity;
    first.delete().await;
    assert_eq!(berth_tests::reason(correct().await), "MEMORY_NOT_FOUND");
    assert_eq!(fixture.texts(&identity, "").await, [""; 0]);
}

async fn a_later_session_recalls_what_an_earlier_one_did(fixture: Fixture) {
    fixture.configure(MemorySettings::default()).await.unwrap();
    let first = fixture.run("ann", "My boat is called Petrel").await;
    let summary = fixture.list(listing("ann", "")).await.unwrap().pop().unwrap();
    let diagnostics = first.memory.unwrap();
    assert_eq!(summary.memory_id, diagnostics.stored_memory_id);
    assert_eq!(summary.session_id, first.session_id);
    fixture.chat(&first.session_id).delete().await;
    fixture.add("ann", "Likes tea").await;

    let second = fixture.diagnostics("ann", "Which boats do I own?").await;
    assert_eq!(
        fixture.shown(&["Petrel", "with pleasure", "Likes tea"]),
        ["Petrel", "with pleasure"]
    );
    let expected = MemoryDiagnostics {
        retrieved: 1,
        path: RetrievalPath::Search.into(),
        scope_hash: diagnostics.scope_hash,
        query_id: second.query_id.clone(),
        query_fingerprint: second.query_fingerprint.clone(),
        stored_memory_id: fixture.list(listing("ann", "")).await.unwrap().remove(0).memory_id,
        identity: "ann".into(),
        ..Default::default()
    };
    assert_eq!(second, expected);
    assert_ne!(second.query_fingerprint, diagnostics.query_fingerprint);

    let other = fixture.diagnostics("bob", "OWN a boat").await;
    assert_eq!((other.retrieved, fixture.shown(&["Petrel"])), (0, vec![]));
    assert_eq!(other.query_fingerprint, second.query_fingerprint);
    assert_ne!(other.query_id, second.query_id);
    assert_ne!(other.scope_hash, second.scope_hash);
}

async fn the_profile_comes_first_and_recent_memories_are_used_when_none_match(fixture: Fixture) {
    let texts = ["A nurse", "Likes tea", "Likes cats", "Lives in Oslo"];
    fixture.set_profile("ann", texts[0]).await.unwrap();
    for text in &texts[1..] {
        fixture.add("ann", text).await;
    }
    let limit = |limit| MemorySettings { recall_limit: Some(limit), ..saving(SavePolicy::Never) };
    fixture.configure(limit(2)).await.unwrap();
    for (task, why) in [("Plan a trip", "no_match"), ("Who are you?", "no_search_words")] {
        let recalled = fixture.diagnostics("ann", task).await;
        assert_eq!((recalled.path(), &*recalled.fallback_reason), (RetrievalPath::Recent, why));
        assert_eq!((recalled.retrieved, recalled.has_profile), (2, true));
        assert_eq!(fixture.shown(&texts), ["A nurse", "Lives in Oslo", "Likes cats"]);
    }

    fixture.configure(limit(0)).await.unwrap();
    assert_eq!(fixture.diagnostics("ann", "tea").await.path(), RetrievalPath::Unspecified);
    assert_eq!(fixture.shown(&texts), ["A nurse"]);
}

async fn the_tools_reach_only_the_memories_of_their_own_scope(fixture: Fixture) {
    let saved = fixture.call("ann", SAVE, json!({ "text": "Likes\0tea\n\"hot\"" })).await;
    let [memory] = &fixture.list(listing("ann", "")).await.unwrap()[..] else {
        panic!("a summary")
    };
    assert_eq!(saved, (format!("Saved as {}.", memory.memory_id), false));
    let (found, _) = fixture.call("ann", SEARCH, json!({ "query": "teas" })).await;
    let expected = json!({ "memory_id": memory.memory_id, "text": "Likes tea\n\"hot\"" });
    assert_eq!(serde_json::from_str::<Value>(&found).unwrap(), expected);

    let forget =
        async |user, id: &str| fixture.call(user, FORGET, json!({ "memory_id": id })).await;
    let unknown = forget("bob", "unknown").await;
    assert!(unknown.1);
    for (user, id) in [("bob", &*memory.memory_id), ("", &*memory.memory_id), ("ann", "' OR 1=1\0")]
    {
        assert_eq!(forget(user, id).await, unknown);
    }
    let (found, _) = fixture.call("bob", SEARCH, json!({ "query": "tea" })).await;
    assert!(!found.contains("Likes"), "{found}");
    for text in [" ".into(), "x".repeat(4_097)] {
        assert!(fixture.call("ann", SAVE, json!({ "text": text })).await.1);
    }
    assert_eq!(fixture.texts("ann", "").await, [&*memory.text]);

    assert!(!forget("ann", &memory.memory_id).await.1);
    assert_eq!(fixture.texts("ann", "").await, [""; 0]);
    assert_eq!(forget("bob", &memory.memory_id).await, unknown);
}

#[tokio::test]
async fn the_policy_decides_which_turns_save_a_summary() {
    let fixture = Fixture::start(None).await;
    let mut counts = Vec::new();
    for policy in [SavePolicy::Never, SavePolicy::Completed, SavePolicy::Always] {
        fixture.configure(saving(policy)).await.unwrap();
        let user = policy.as_str_name();
        assert!(fixture.run(user, &"Très long. ".repeat(2_000)).await.success);
        assert!(!fixture.run(user, "Fail").await.success);
        counts.push((
            fixture.texts(user, "pleasure").await.len(),
            fixture.texts(user, "").await.len(),
        ));
    }
    assert_eq!(counts, [(0, 0), (1, 1), (1, 2)]);
}

#[tokio::test]
async fn the_agent_and_the_session_choose_the_scope() {
    let fixture = Fixture::start(None).await;
    let texts = ["A nurse", "Of Ann", "Of the ticket", "Of nobody", "Of the team"];
    fixture.set_profile("ann", texts[0]).await.unwrap();
    for (identity, text) in ["ann", "ticket", ""].into_iter().zip(&texts[1..]) {
        fixture.add(identity, text).await;
    }
    let shared = CreateMemoryRequest { store_id: "team".into(), ..new_memory("", texts[4]) };
    fixture.create(shared).await.unwrap();
    let shown = async |user_id, correlation_id: &str| {
        let request =
            RunTaskRequest { correlation_id: correlation_id.into(), ..task_for(user_id, "Hi") };
        assert!(fixture.chat("").run_with(request).await.unwrap().success);
        fixture.shown(&texts)
    };
    assert_eq!(shown("ann", "ticket").await, ["A nurse", "Of Ann"]);
    assert_eq!(shown("", "ticket").await, ["Of the ticket"]);
    assert_eq!(shown("", "").await, [""; 0]);
    fixture.configure(MemorySettings { shared: true, ..saving(SavePolicy::Never) }).await.unwrap();
    assert_eq!(shown("", "").await, ["Of nobody"]);

    let team = MemorySettings { store_id: "team".into(), shared: true, ..Default::default() };
    fixture.configure(team).await.unwrap();
    assert_eq!(shown("ann", "").await, ["A nurse", "Of the team"]);

    fixture.configure(None).await.unwrap();
    assert_eq!(fixture.run("ann", "Hi").await.memory, None);
    let request = fixture.model.last_request();
    assert_eq!(request.user_texts(), ["Hi"]);
    assert!(!request.tools.contains(&SEARCH.into()));
    assert_eq!(fixture.texts("ann", "").await, ["Of Ann"]);
}

async fn a_session_keeps_its_identity_and_is_not_told_what_it_knows(fixture: Fixture) {
    let settings = MemorySettings { recall_limit: Some(1), ..Default::default() };
    fixture.configure(settings).await.unwrap();
    fixture.set_profile("ann", "A nurse").await.unwrap();
    fixture.add("ann", "Likes tea").await;
    let chat = fixture.chat("s");
    let run = async |identity: &str| {
        let (correlation_id, task) = (identity.into(), "Plan a trip".into());
        chat.run_with(RunTaskRequest { correlation_id, task, ..Default::default() }).await
    };
    for _ in 0..3 {
        run("ann").await.unwrap();
    }
    let notices = chat.logged(|kind| match kind {
        event::Kind::NoticeAdded(notice) => Some(notice.text),
        _ => None,
    });
    let notices = notices.await.concat();
    assert_eq!(
        ["A nurse", "Likes tea", "Asked:"].map(|text| notices.matches(text).count()),
        [1, 3, 0]
    );
    assert_eq!(berth_tests::reason(run("bob").await), "SESSION_PINNED");
}
