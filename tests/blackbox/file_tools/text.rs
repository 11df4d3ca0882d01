//! Encodings, line ends, NULs and long files.

use serde_json::json;

use super::{Project, assert_has, unnumbered, utf16};

#[tokio::test]
async fn every_tool_sees_the_same_text_and_the_file_keeps_its_style() {
    let styles: [fn(&str) -> Vec<u8>; 6] = [
        |text| text.replace('\n', "\r\n").into(),
        |text| text.replace('\n', "\r").into(),
        |text| text.replacen('\n', "\r\n", 1).replacen("\nend", "\rend", 1).into(),
        |text| format!("\u{feff}{text}").into(),
        |text| utf16(&text.replace('\n', "\r\n"), u16::to_le_bytes),
        |text| utf16(text, u16::to_be_bytes),
    ];
    let [first, edited, written] =
        ["é=1\nport=1\nend\n", "é=2\nport=𝄞\nend\n", "ü=3\nport=𝄞\nend\n"];
    let project = Project::with(&[]).await;
    for style in styles {
        project.chat.upload("f", &style(first)).await.unwrap();
        let seen = project.call("read", json!({ "file_path": "f" })).await.unwrap();
        assert_eq!(unnumbered(&seen), first);
        let found = project.call("grep", json!({ "pattern": "^(é=1|end)$" })).await;
        assert_eq!(found.unwrap(), "f:1:é=1\nf:3:end");

        let edit = json!({ "file_path": "f", "old_string": first, "new_string": edited });
        project.call("edit", edit).await.unwrap();
        assert_eq!(project.file("f").await, style(edited));
        let report = project.call("write", json!({ "file_path": "f", "content": written })).await;
        assert_has(&report.unwrap(), &["The file keeps its"]);
        assert_eq!(project.file("f").await, style(written));
    }
}

#[tokio::test]
async fn another_encoding_is_named_and_never_mixed_with_utf8() {
    let project = Project::with(&[("menu", b"title=Men\xfc\r\nclose=Close\r\n")]).await;
    let seen = project.call("read", json!({ "file_path": "menu" })).await.unwrap();
    assert_has(&seen, &["Men\u{fffd}\n", "not UTF-8"]);
    let found = project.call("grep", json!({ "pattern": "Menü" })).await.unwrap();
    assert_has(&found, &["[No matches.]", "Not UTF-8", "menu"]);

    let edit = |new| json!({ "file_path": "menu", "old_string": "=Close", "new_string": new });
    let write = |content: &str| json!({ "file_path": "menu", "content": content });
    assert_has(&project.call("edit", edit("=Schließen")).await.unwrap_err(), &["not UTF-8"]);
    assert_has(&project.call("write", write(&unnumbered(&seen))).await.unwrap_err(), &["U+FFFD"]);
    project.call("edit", edit("=Quit")).await.unwrap();
    assert_eq!(project.file("menu").await, b"title=Men\xfc\r\nclose=Quit\r\n");

    assert_has(&project.call("write", write("Menü\n")).await.unwrap(), &["encoding has changed"]);
    assert_eq!(project.file("menu").await, "Menü\r\n".as_bytes());
}

#[tokio::test]
async fn a_cell_writes_exact_bytes_and_is_not_given_utf16() {
    let wide = utf16("a\nb\n", u16::to_le_bytes);
    let project = Project::with(&[("f", "\u{feff}a\r\n".as_bytes()), ("wide", &wide)]).await;
    let code = "tools.write(file_path='f', content='b\\n'); tools.read(file_path='wide', offset=2)";
    assert_has(&project.call("python", json!({ "code": code })).await.unwrap_err(), &["UTF-16"]);
    assert_eq!(project.file("f").await, b"b\n");
}

#[tokio::test]
async fn a_log_with_stray_nuls_is_text() {
    let project = Project::with(&[("log", b"started\n\0\0restarted\n")]).await;
    let seen = project.call("read", json!({ "file_path": "log", "limit": 1 })).await;
    assert_eq!(seen.unwrap(), "     1\tstarted\n");
    let found = project.call("grep", json!({ "pattern": "restarted" })).await;
    assert_eq!(found.unwrap(), "log:2:\0\0restarted");
}

#[tokio::test]
async fn a_long_file_comes_in_pages_of_whole_lines() {
    let text: String = (1..=4000).map(|n| format!("row {n}\n")).collect();
    let project = Project::with(&[("long", &utf16(&text, u16::to_le_bytes))]).await;
    let first = project.call("read", json!({ "file_path": "long" })).await.unwrap();
    let offset = unnumbered(&first).lines().count() + 1;
    assert_has(&first, &["has 4000 lines", &format!("offset={offset};")]);
    let second = project.call("read", json!({ "file_path": "long", "offset": offset })).await;
    let both = unnumbered(&first) + &unnumbered(&second.unwrap());
    assert!(both.len() > first.len() / 2 && text.starts_with(&both));
    let two = project.call("read", json!({ "file_path": "long", "offset": 7, "limit": 2 })).await;
    assert_eq!(two.unwrap(), "     7\trow 7\n     8\trow 8\n");
}

#[tokio::test]
async fn reads_that_share_a_step_get_shorter_pages_and_lose_no_middle() {
    let text: String = (1..=4000).map(|n| format!("строка номер {n}\n")).collect();
    let project = Project::with(&[("long", text.as_bytes())]).await;
    let alone = project.call("read", json!({ "file_path": "long" })).await.unwrap();
    let read = |offset| format!("!read {}\n", json!({ "file_path": "long", "offset": offset }));
    project.chat.ask(&String::from_iter((1..=20).map(read))).await;
    let request = project.stack.model.last_request();
    assert_eq!(request.new_results().len(), 20);
    for (result, offset) in request.new_results().iter().zip(1..) {
        let page = unnumbered(&result.text);
        assert!(result.text.len() < alone.len() * 3 / 4 && text.contains(&page), "{}", result.text);
        assert_has(&result.text, &[&format!("offset={};", offset + page.lines().count())]);
    }
}

#[tokio::test]
async fn an_image_is_fetched_up_to_its_limit() {
    let project = Project::with(&[]).await;
    let make = r"$ printf '\x89PNG\r\n\x1a\n' | tee at over >/dev/null; truncate -s 32M at; truncate -s 33554433 over";
    project.chat.ask(make).await;
    let at = project.call("read", json!({ "file_path": "at" })).await.unwrap_err();
    assert!(at.starts_with("at is not shown") && !at.contains("read the copy"), "{at}");
    let over = project.call("read", json!({ "file_path": "over" })).await.unwrap_err();
    assert_has(&over, &["over 32 MiB", "read the copy"]);
}

#[tokio::test]
async fn several_edits_are_made_in_order_or_not_at_all() {
    let project = Project::with(&[("f", b"a a b\n")]).await;
    let edits = |last| {
        let all = json!({ "old_string": "a", "new_string": "c", "replace_all": true });
        json!({ "file_path": "f", "edits": [all, { "old_string": last, "new_string": "d" }] })
    };
    let refusal = project.call("edit", edits("a b")).await.unwrap_err();
    assert_has(&refusal, &["No edit was made", "edits[1].old_string does not occur"]);
    assert_eq!(project.file("f").await, b"a a b\n");
    assert_has(&project.call("edit", edits("c b")).await.unwrap(), &["Replaced 3"]);
    assert_eq!(project.file("f").await, b"c d\n");
}

#[tokio::test]
async fn a_secret_in_utf16_is_masked_and_survives_several_edits() {
    let mut random = fastrand::Rng::with_seed(1);
    let token = format!("ghp_{}", String::from_iter((0..36).map(|_| random.alphanumeric())));
    let file = |n| utf16(&format!("key{n} = {token}\r\nn = {n}\r\n"), u16::to_le_bytes);
    let project = Project::with(&[("env", &file(1))]).await;
    let seen = unnumbered(&project.call("read", json!({ "file_path": "env" })).await.unwrap());
    let found = project.call("grep", json!({ "pattern": "^n", "-B": 1 })).await.unwrap();
    let miss = json!({ "file_path": "env", "old_string": "key1=", "new_string": "" });
    let near = project.call("edit", miss).await.unwrap_err();
    for text in [&seen, &found, &near] {
        assert!(text.contains("[masked-secret:") && !text.contains(&token), "{text}");
    }
    let line = seen.lines().next().unwrap();
    let edits = json!([
        { "old_string": "n = 1", "new_string": "n = 2" },
        { "old_string": line, "new_string": line.replace("key1", "key2") },
    ]);
    project.call("edit", json!({ "file_path": "env", "edits": edits })).await.unwrap();
    assert_eq!(project.file("env").await, file(2));
}
