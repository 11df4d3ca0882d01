//! Tests the limits on skills, and on what skills and packs add to an agent.

use std::io::{Cursor, Write};

use futures::future::join_all;
use serde_json::{Value, json};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use crate::rows::*;
use crate::stack::Stack;
use crate::tally::Tally;
use crate::{KIB, MIB};

pub const MANIFEST: &str = "---\nname: a\ndescription: A skill\n---\nGo";

/// A skill with other files of these sizes.
pub fn zip(manifest: &str, files: impl IntoIterator<Item = (String, usize)>) -> Vec<u8> {
    let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
    let mut writer = ZipWriter::new(Cursor::new(Vec::new()));
    let files = files.into_iter().map(|(path, bytes)| (path, x(bytes)));
    for (path, content) in files.chain([("SKILL.md".into(), manifest.into())]) {
        writer.start_file(path, options).unwrap();
        writer.write_all(content.as_bytes()).unwrap();
    }
    writer.finish().unwrap().into_inner()
}

/// A skill of `count` files in all.
fn files(count: usize) -> Value {
    base64(&zip(MANIFEST, (1..count).map(|index| (index.to_string(), 0))))
}

/// The entries share one MiB of data, so the zip is small.
fn unpacking_to(bytes: usize) -> Value {
    let files = [("0".into(), MIB), ("rest".into(), bytes - 31 * MIB - MANIFEST.len())];
    let mut writer = ZipWriter::new_append(Cursor::new(zip(MANIFEST, files))).unwrap();
    (1..31).for_each(|index| writer.shallow_copy_file("0", &index.to_string()).unwrap());
    base64(&writer.finish().unwrap().into_inner())
}

fn with_path(path: String) -> Value {
    base64(&zip(MANIFEST, [(path, 0)]))
}

fn named(name: &str) -> Value {
    json!({ "archive": base64(&zip(&MANIFEST.replace("name: a", &format!("name: {name}")), [])) })
}

#[tokio::test]
async fn a_skill_is_limited() {
    let (stack, mut tally) = (Stack::alone().await, Tally::default());
    let api = &stack.api;
    api.must("UploadSkill", named("b")).await;
    let stored = async |n| {
        stack.sql(&format!("UPDATE skills SET size = {n} - LENGTH(tar)"));
        api.call("UploadSkill", named("c")).await
    };
    let words = ["ResourceExhausted QUOTA_EXCEEDED", "4294967296"];
    tally.refuses("a tenant's skills", 4 << 30, &words, stored).await;
    stack.sql("UPDATE skills SET size = LENGTH(tar)");

    let rows = [
        most("archive", 2_000, files),
        most("archive", 32 * MIB, unpacking_to).stated("32 MiB"),
        most("archive", 1_024, |n| with_path(padded(&"folder/".repeat(140), n, ""))),
        most("archive", 255, |n| with_path(x(n))),
        most("archive", 512 * KIB, |n| base64(&zip(&padded(MANIFEST, n, ""), []))),
        most("archive", 4_096, |n| base64(&zip(&MANIFEST.replace("A skill", &x(n)), []))),
    ];
    tally.fields(api, "UploadSkill", json!({}), rows).await;

    stack.agent(json!({ "toolset": {}, "skills": [{ "skill_id": "a" }] })).await;
    let all_named = async |n| {
        api.must("UploadSkill", json!({ "archive": files(n) })).await;
        !stack.tool("load_skill", json!({ "name": "a" })).await.unwrap().contains("and 1 more")
    };
    tally.cuts("files named", 40, all_named).await;
}

#[tokio::test]
async fn an_agent_with_its_packs_is_limited() {
    let (stack, mut tally) = (Stack::alone().await, Tally::default());
    let api = &stack.api;
    let save = async |pack: Value| api.must("SavePack", json!({ "pack": pack })).await;
    let too_large = "FailedPrecondition AGENT_TOO_LARGE";

    let upload = async |index| api.must("UploadSkill", named(&format!("n{index}"))).await;
    join_all((0..256).map(upload)).await;
    stack.agent(json!({ "skills": [{ "skill_id": "summarise" }], "pack_ids": ["n0"] })).await;
    let skills = async |n: usize| {
        let skills = list(n - 1, |name| json!({ "skill_id": name }));
        save(json!({ "pack_id": "n0", "skills": skills })).await;
        api.call("CreateSession", json!({})).await
    };
    tally.refuses("skills", 256, &[too_large, "257 skills"], skills).await;

    for index in 0..4 {
        save(json!({ "pack_id": format!("n{index}"), "knowledge": x(350 * KIB) })).await;
    }
    stack.agent(json!({ "pack_ids": names(5), "system_prompt": x(400 * KIB) })).await;
    let create = async |bytes| {
        save(json!({ "pack_id": "n4", "knowledge": x(bytes) })).await;
        api.call("CreateSession", json!({})).await
    };
    // Only the error message reveals the size of the rest of a session.
    let refusal = create(300 * KIB).await.unwrap_err();
    let total: usize = refusal.split(' ').find_map(|word| word.parse().ok()).unwrap();
    let bytes = async |n| create(n + 300 * KIB - total).await;
    tally.refuses("bytes", 2 * MIB, &[too_large, "2097153 bytes"], bytes).await;
}
