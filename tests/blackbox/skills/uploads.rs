//! Tests uploading skills, and their versions.

use berth_tests::{Launch, Postgres, reason};

use super::*;
use crate::sessions::Stack;

async fn listed(berth: &Service, page_size: i32) -> Vec<String> {
    let (mut names, mut page_token) = (Vec::new(), String::new());
    loop {
        let request = ListSkillsRequest { page_size, page_token, ..Default::default() };
        let page = client(berth).list_skills(request).await.unwrap().into_inner();
        names.extend(
            page.skills.iter().map(|skill| format!("{} {}", skill.skill_id, skill.version)),
        );
        page_token = page.next_page_token;
        if page_token.is_empty() {
            return names;
        }
    }
}

async fn versions_are_kept(flags: impl FnOnce(Launch) -> Launch) {
    let mut stack = Stack::with(flags).await;
    let text = manifest("pdf", "First");
    let first = upload(&stack.berth, &[("SKILL.md", &text), ("a/b.txt", b"b")]).await.unwrap();
    assert_eq!((&*first.skill_id, first.version, &*first.description), ("pdf", 1, "All about pdf"));
    stack.berth.restart().await;
    let berth = &stack.berth;
    let rezipped = upload(berth, &[("pdf/a/b.txt", b"b"), ("pdf/SKILL.md", &text)]).await;
    assert_eq!(rezipped.unwrap(), first);
    assert_eq!(save(berth, "pdf", "Second").await.version, 2);

    let files = vec!["SKILL.md".into(), "a/b.txt".into()];
    let expected = GetSkillResponse { skill: Some(first), instructions: "First".into(), files };
    assert_eq!(get(berth, "pdf", 1).await.unwrap(), expected);
    assert_eq!(get(berth, "pdf", 0).await.unwrap().instructions, "Second");
    assert_refused(get(berth, "pdf", 3).await, Code::NotFound, "version 3");

    for name in ["zebra", "summarise", "audit"] {
        save(berth, name, "Ours").await;
    }
    for page_size in [0, 1, 2, 3] {
        let all = ["code-analysis 0", "summarise 1", "web-search 0", "audit 1", "pdf 2", "zebra 1"];
        assert_eq!(listed(berth, page_size).await, all);
    }
    for name in ["pdf", "summarise"] {
        delete(berth, name).await.unwrap();
    }
    assert_eq!(reason(get(berth, "pdf", 1).await), "SKILL_NOT_FOUND");
    assert_eq!(reason(delete(berth, "pdf").await), "SKILL_NOT_FOUND");
    assert_eq!(get(berth, "summarise", 0).await.unwrap().skill.unwrap().version, 0);
    assert_eq!(reason(delete(berth, "summarise").await), "SKILL_BUILT_IN");
}

#[tokio::test]
async fn only_a_changed_upload_is_a_new_version_in_sqlite() {
    versions_are_kept(|launch| launch).await;
}

#[tokio::test]
async fn only_a_changed_upload_is_a_new_version_in_postgres() {
    let postgres = Postgres::start().await;
    versions_are_kept(|launch| launch.flag("database", postgres.url())).await;
}

#[tokio::test]
async fn a_skill_saved_and_zipped_on_windows_loads() {
    let stack = Stack::start().await;
    let text = "\u{feff}---\r\nname: Menu Prices\r\ndescription: Use when: a café asks\r\nmetadata:\r\n\tby: me\r\n---\r\nOne\r\nTwo\r\n";
    let text = Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    upload(&stack.berth, &[("menu\\skill.md", &text), ("menu\\data\\a.csv", b"")]).await.unwrap();
    let found = get(&stack.berth, "menu-prices", 0).await.unwrap();
    assert_eq!(found.skill.unwrap().description, "Use when: a café asks");
    assert_eq!(found.instructions, "One\nTwo");
    assert_eq!(found.files, ["data/a.csv", "skill.md"]);
}

#[tokio::test]
async fn a_bad_upload_says_why_and_leaves_the_skill_as_it_was() {
    let stack = Stack::start().await;
    let kept = save(&stack.berth, "pdf", "Kept").await;
    let (text, long) = (manifest("pdf", "New"), manifest("pdf", &"x".repeat(512 << 10)));
    let zeros = vec![0; 32 << 20];
    let cases: [(Files, &str); 7] = [
        (&[("SKILL.md", &text), ("../.profile", b"")], "\"../.profile\" leads out"),
        (&[("SKILL.md", &text), ("zeros", &zeros)], "limit of 32 MiB"),
        (&[("SKILL.md", &long)], "the limit is 524288"),
        (&[("SKILL.md", b"---\nname: pdf\ndescription: 'it's'\n---")], "SKILL.md, line 3:"),
        (&[("a/SKILL.md", &text), ("b/SKILL.md", &text)], "zip one skill's folder"),
        (&[("SKILL.md.txt", &text)], "has [\"SKILL.md.txt\"]"),
        (&[], "has no SKILL.md"),
    ];
    for (files, words) in cases {
        assert_refused(upload(&stack.berth, files).await, Code::InvalidArgument, words);
    }
    assert_eq!(get(&stack.berth, "pdf", 0).await.unwrap().skill, Some(kept));
}
