//! Tests listing, correcting and deleting memories and profiles.

use berth_shared::status::field;
use berth_tests::reason;
use futures::future::join_all;

use super::*;

on_both_databases!(
    memories_are_listed_corrected_and_deleted,
    a_repeated_request_saves_once_and_revives_nothing,
    tenants_stores_and_identities_are_kept_apart,
    a_tenant_at_its_limit_can_still_correct_and_delete,
);

async fn memories_are_listed_corrected_and_deleted(fixture: Fixture) {
    let tea = fixture.add("ann", "\u{feff}Likes tea\r\nwith milk\r\n").await;
    assert_eq!((&*tea.store_id, &*tea.identity), ("default", "ann"));
    assert_eq!(tea.text, "Likes tea\nwith milk");
    let (cats, oslo) =
        (fixture.add("ann", "Likes cats").await, fixture.add("ann", "In Oslo").await);
    let paged = async |query| {
        fixture.list(ListMemoriesRequest { page_size: 1, ..listing("ann", query) }).await.unwrap()
    };
    assert_eq!(paged("").await, [oslo.clone(), cats.clone(), tea.clone()]);
    assert_eq!(paged("likes tea").await, [tea.clone(), cats.clone()]);

    let coffee = fixture.update(&tea.memory_id, "Likes coffee").await.unwrap();
    assert_eq!(coffee.create_time, tea.create_time);
    assert_ne!(coffee.update_time, tea.update_time);
    assert_eq!(paged("tea").await, []);
    assert_eq!(paged("likes coffee").await, [coffee.clone(), cats.clone()]);

    for memory in [&cats, &oslo] {
        fixture.delete(&memory.memory_id).await.unwrap();
    }
    assert_eq!(reason(fixture.delete(&cats.memory_id).await), "MEMORY_NOT_FOUND");
    assert_eq!(reason(fixture.update(&cats.memory_id, "Dogs").await), "MEMORY_NOT_FOUND");
    // This takes the position of a deleted memory, and must not inherit its words.
    let wordless = fixture.add("ann", "?!").await;
    assert_eq!(paged("likes cats Oslo").await, std::slice::from_ref(&coffee));
    assert_eq!(paged("").await, [wordless, coffee]);

    for text in ["A nurse", "A doctor"] {
        fixture.set_profile("ann", text).await.unwrap();
        assert_eq!(fixture.profile("ann").await.unwrap(), text);
    }
    let delete = DeleteProfileRequest { identity: "ann".into() };
    fixture.client().delete_profile(delete.clone()).await.unwrap();
    assert_eq!(reason(fixture.client().delete_profile(delete).await), "PROFILE_NOT_FOUND");
    assert_eq!(reason(fixture.profile("ann").await), "PROFILE_NOT_FOUND");
}

async fn a_repeated_request_saves_once_and_revives_nothing(fixture: Fixture) {
    let request =
        CreateMemoryRequest { request_id: "once".into(), ..new_memory("ann", "Likes tea") };
    let answers = join_all((0..8).map(|_| fixture.create(request.clone()))).await;
    let saved = fixture.list(listing("ann", "")).await.unwrap();
    assert_eq!(saved.len(), 1);
    answers.into_iter().for_each(|answer| assert_eq!(answer.unwrap(), saved[0]));
    let other = CreateMemoryRequest { text: "Likes coffee".into(), ..request.clone() };
    assert_eq!(reason(fixture.create(other).await), "REQUEST_ID_REUSED");
    let corrected = fixture.update(&saved[0].memory_id, "Likes green tea").await.unwrap();
    assert_eq!(fixture.create(request.clone()).await.unwrap(), corrected);

    fixture.delete(&saved[0].memory_id).await.unwrap();
    assert_eq!(reason(fixture.create(request).await), "MEMORY_NOT_FOUND");
    assert_eq!(fixture.texts("ann", "").await, [""; 0]);
}

async fn tenants_stores_and_identities_are_kept_apart(mut fixture: Fixture) {
    fixture.become_tenant("acme").await;
    fixture.set_profile("ann", "A nurse").await.unwrap();
    let scopes = [("", "ann"), ("", "Ann"), ("", ""), ("", "%"), ("a", "bc"), ("ab", "c")];
    let mut saved = Vec::new();
    for (store, identity) in scopes {
        let (store_id, request_id) = (store.into(), "same".into());
        let request =
            CreateMemoryRequest { store_id, request_id, ..new_memory(identity, "Likes tea") };
        saved.push(fixture.create(request).await.unwrap());
    }

    fixture.become_tenant("other").await;
    for query in ["", "tea"] {
        assert_eq!(fixture.texts("ann", query).await, [""; 0]);
    }
    assert_eq!(reason(fixture.update(&saved[0].memory_id, "Mine").await), "MEMORY_NOT_FOUND");
    assert_eq!(reason(fixture.delete(&saved[0].memory_id).await), "MEMORY_NOT_FOUND");
    assert_eq!(reason(fixture.profile("ann").await), "PROFILE_NOT_FOUND");
    let stranger = fixture.diagnostics("ann", "tea").await;
    assert_eq!((stranger.retrieved, stranger.has_profile), (0, false));

    fixture.become_tenant("acme").await;
    for ((store, identity), memory) in scopes.into_iter().zip(saved) {
        for query in ["", "tea"] {
            let request =
                ListMemoriesRequest { store_id: store.into(), ..listing(identity, query) };
            assert_eq!(fixture.list(request).await.unwrap(), std::slice::from_ref(&memory));
        }
    }
    let owner = fixture.diagnostics("ann", "tea").await;
    assert_eq!((owner.retrieved, owner.has_profile), (1, true));
    assert_ne!(owner.scope_hash, stranger.scope_hash);
}

async fn a_tenant_at_its_limit_can_still_correct_and_delete(fixture: Fixture) {
    let tea = fixture.add("ann", "Likes tea").await;
    fixture.sql("UPDATE memory_usage SET items = 9999999");
    fixture.set_profile("ann", "A nurse").await.unwrap();
    assert_eq!(reason(fixture.create(new_memory("ann", "More")).await), "QUOTA_EXCEEDED");
    assert_eq!(reason(fixture.set_profile("bob", "A cook").await), "QUOTA_EXCEEDED");

    fixture.set_profile("ann", "A doctor").await.unwrap();
    fixture.update(&tea.memory_id, "Likes coffee").await.unwrap();
    fixture.delete(&tea.memory_id).await.unwrap();
    fixture.add("ann", "Fits").await;
    assert_eq!(fixture.texts("ann", "").await, ["Fits"]);
}

#[tokio::test]
async fn a_bad_request_names_its_field() {
    let fixture = Fixture::start(None).await;
    let refused = |result: Result<(), Status>| field(&result.unwrap_err()).unwrap();
    let (good, long) = (new_memory("ann", "Likes tea"), "x".repeat(4_097));
    for (name, request) in [
        ("text", new_memory("ann", "\u{feff} \n")),
        ("text", new_memory("ann", "t\0e\0a\0")),
        ("text", new_memory("ann", &long)),
        ("identity", new_memory("a\0", "Likes tea")),
        ("identity", new_memory(&long[..257], "Likes tea")),
        ("store_id", CreateMemoryRequest { store_id: "a/b".into(), ..good.clone() }),
        ("request_id", CreateMemoryRequest { request_id: "a b".into(), ..good }),
    ] {
        assert_eq!(refused(fixture.create(request).await.map(drop)), name);
    }
    let longest = fixture.add("ann", &long[1..]).await;
    assert_eq!(refused(fixture.update(&longest.memory_id, "").await.map(drop)), "text");
    assert_eq!(refused(fixture.delete("").await), "memory_id");
    assert_eq!(refused(fixture.set_profile("", "A nurse").await), "profile.identity");
    assert_eq!(refused(fixture.set_profile("ann", &long.repeat(2)).await), "profile.text");
    for query in ["", "tea"] {
        let request = ListMemoriesRequest { page_token: "made-up".into(), ..listing("ann", query) };
        assert_eq!(refused(fixture.list(request).await.map(drop)), "page_token");
    }
    for (name, settings) in [
        ("store_id", MemorySettings { store_id: "a b".into(), ..Default::default() }),
        ("recall_limit", MemorySettings { recall_limit: Some(-1), ..Default::default() }),
        ("recall_limit", MemorySettings { recall_limit: Some(51), ..Default::default() }),
        ("save", MemorySettings { save: 9, ..Default::default() }),
    ] {
        assert_eq!(refused(fixture.configure(settings).await), format!("agent.memory.{name}"));
    }
    assert_eq!(fixture.list(listing("ann", "")).await.unwrap(), [longest]);
}
