//! Tests the limits on files and standard input that the CLI reads.

use std::fs::{self, File};

use berth_tests::model::Reply;
use berth_tests::{Launch, command, eventually};
use serde_json::json;
use tempfile::TempDir;

use crate::MIB;
use crate::rows::{padded, x};
use crate::skills::{MANIFEST, zip};
use crate::stack::Stack;
use crate::tally::Tally;

/// A zip of exactly this size.
fn skill(bytes: usize) -> Vec<u8> {
    let holding = |data| zip(MANIFEST, [("data".into(), data)]);
    holding(bytes - holding(0).len())
}

/// Sixteen copies of one text, and the rest. Each of the 34 nodes counts 16 bytes.
fn aliases(bytes: usize) -> Vec<u8> {
    let (text, rest) = (x(MIB - 64), x(bytes - 16 * (MIB - 64) - 34 * 16));
    format!("[&a {text}, {}{rest}]", "*a, ".repeat(15)).into()
}

#[tokio::test]
async fn the_cli_enforces_its_limits_on_files_and_standard_input() {
    let sandbox = Launch::sandbox().start().await;
    let (stack, mut tally) = (Stack::of(Launch::orchestrator(&sandbox)).await, Tally::default());
    let folder = TempDir::new().unwrap();
    // The content is passed both as the file `input` and as standard input.
    let berth = async |arguments: &str, content: Vec<u8>| {
        let input = folder.path().join("input");
        fs::write(&input, content).unwrap();
        let mut berth = command("berth");
        berth.args(arguments.split(' ')).env("BERTH_SERVER", stack.berth.url());
        let ran = berth.current_dir(&folder).stdin(File::open(input).unwrap()).output().await;
        let ran = ran.unwrap();
        ran.status.success().then_some(()).ok_or(String::from_utf8_lossy(&ran.stderr).into_owned())
    };

    type Content = fn(usize) -> Vec<u8>;
    let text: Content = |n| x(n).into();
    let rows: [(&str, usize, Content); 7] = [
        ("apply input", 4, |n| padded("agent_id: a\n#", n, "").into()),
        ("run --session a -", 1, text),
        ("chat", 1, |n| (x(n) + "\n").into()),
        ("chat", 1, |n| (x(n) + "\r\n").into()),
        ("exec -i a true", 3, text),
        ("run --session a --attach input Look", 14, text),
        ("skills add input", 15, skill),
    ];
    for (arguments, mib, content) in rows {
        let attempt = async |n| berth(arguments, content(n)).await;
        tally.refuses(arguments, mib * MIB, &[&format!("limit of {mib} MiB")], attempt).await;
    }

    fs::write(folder.path().join("SKILL.md"), MANIFEST).unwrap();
    let unpacked = async |n| berth("skills add .", vec![0; n - MANIFEST.len()]).await;
    tally.refuses("a skill's folder", 32 * MIB, &["limit of 32 MiB"], unpacked).await;

    stack.script([Reply::silence()]);
    stack.api.must("CreateSession", json!({ "session_id": "busy" })).await;
    stack.api.must("SendMessage", json!({ "session_id": "busy", "text": "Wait" })).await;
    let is_running = async || (stack.model.last_request().last_user_text() == "Wait").then_some(());
    eventually("a turn to answer", is_running).await;
    // These are read whole and then refused for another reason.
    for arguments in [
        "run --rubric input Go",
        "run --output-schema input Go",
        "answer busy call -",
        "vaults set v NAME",
    ] {
        let is_read =
            async |n| !berth(arguments, text(n)).await.unwrap_err().contains("limit of 1 MiB");
        tally.cuts(arguments, MIB, is_read).await;
    }

    // No definition is this deep or large, so within the limit the file is refused for its shape.
    let is_read =
        async |content| !berth("apply input", content).await.unwrap_err().contains("limit");
    tally.cuts("levels", 32, async |n| is_read(("- ".repeat(n) + "x").into()).await).await;
    tally.cuts("aliases", 16 * MIB, async |n| is_read(aliases(n)).await).await;
}
