//! Tests which memories a search finds, and in which order.

use std::collections::HashSet;

use serde_json::json;

use super::*;

on_both_databases!(search_text_is_never_query_syntax, rare_words_count_most_however_old_the_memory);

async fn search_text_is_never_query_syntax(fixture: Fixture) {
    let texts = ["Deployed to Zürich", "東京都に住んでいる", "tea'); DROP TABLE \"memories\"; --"];
    for text in texts {
        fixture.add("ann", text).await;
    }
    assert_eq!(fixture.texts("ann", "DEPLOYING").await, [texts[0]]);
    assert_eq!(fixture.texts("ann", "東京").await, [texts[1]]);
    assert_eq!(fixture.texts("ann", texts[2]).await, [texts[2]]);

    let long = format!("zurich {}", "é".repeat(100_000));
    let many = (0..5_000).fold("zurich".to_owned(), |words, number| format!("{words} w{number}"));
    let hostile = [
        "\"zurich",
        "zurich'",
        "NOT zurich",
        "!zurich",
        "-zurich",
        "zurich AND absent",
        "zurich & absent",
        "zurich <-> absent",
        "NEAR(zurich absent, 1)",
        "entries:zurich",
        "{absent}: ^zurich",
        "((zurich",
        "zurich\\",
        "zurich\0absent",
        "zurich:*A",
        "$1 zurich ?",
        "zurich' OR '1'='1",
        "\u{feff}zu\u{308}rich\u{202e}",
        &long,
        &many,
    ];
    for query in hostile {
        assert_eq!(fixture.texts("ann", query).await, [texts[0]], "{query:.40}");
        let recalled = fixture.diagnostics("ann", &format!(" {query}")).await;
        let outcome = (recalled.path(), recalled.retrieved, &*recalled.error);
        assert_eq!(outcome, (RetrievalPath::Search, 1, ""), "{query:.40}");
    }
    for query in ["*", "zur*", "zur:*", "%", "_", "\"\"", "'", "\0", "AND", "OR NOT", "() | &"] {
        assert_eq!(fixture.texts("ann", query).await, [""; 0], "{query}");
        let (said, is_error) = fixture.call("ann", SEARCH, json!({ "query": query })).await;
        assert_eq!((&*said, is_error), ("No memory has any of those words.", false), "{query}");
    }
}

/// Among so many memories, `report` and `budget` are too common for all their matches to be read.
async fn rare_words_count_most_however_old_the_memory(fixture: Fixture) {
    let (rare, both, newest) = ("The zebra report", "A budget report", "The newest report");
    for text in [rare, both, "report", "budget"] {
        fixture.add("ann", text).await;
    }
    // Copying rows is much faster than calling the API.
    fixture.sql(
        "WITH RECURSIVE copies (number) AS (SELECT 1 UNION ALL SELECT number + 1 FROM copies WHERE number < 1100)
         INSERT INTO memories SELECT tenant, id || number, scope, position + 2 * number, store, identity,
             session_name, created_at, updated_at, terms, text FROM memories, copies WHERE position > 2;
         UPDATE memory_counts SET memories = memories + 1100 WHERE entry LIKE '%report' OR entry LIKE '%budget';
         UPDATE memory_counts SET memories = memories + 2200 WHERE LENGTH(entry) = 32",
    );
    fixture.add("ann", newest).await;
    let settings = MemorySettings { recall_limit: Some(1), ..saving(SavePolicy::Never) };
    fixture.configure(settings).await.unwrap();

    for (task, best) in [("report", newest), ("zebra report", rare), ("budget report", both)] {
        fixture.diagnostics("ann", task).await;
        assert_eq!(fixture.shown(&[rare, both, newest]), [best], "{task}");
    }
    let request = ListMemoriesRequest { page_size: 400, ..listing("ann", "zebra budget report") };
    let matches = fixture.list(request).await.unwrap();
    assert_eq!([&matches[0].text, &matches[1].text, &matches[2].text], [rare, both, "budget"]);
    let ids = HashSet::<_>::from_iter(matches.iter().map(|memory| &memory.memory_id));
    assert_eq!((matches.len(), ids.len()), (1_000, 1_000));
}
