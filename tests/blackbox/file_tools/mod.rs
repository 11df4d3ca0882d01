//! Tests `read`, `write`, `edit`, `glob` and `grep` on the files that real projects have.

mod mistakes;
mod search;
mod text;

use serde_json::Value;

use crate::sessions::{Chat, Stack};

/// A session with some files.
struct Project {
    stack: Stack,
    chat: Chat,
}

impl Project {
    async fn with(files: &[(&str, &[u8])]) -> Self {
        let stack = Stack::start().await;
        let chat = stack.chat("a").create().await;
        for (path, content) in files {
            chat.upload(path, content).await.unwrap();
        }
        Self { stack, chat }
    }

    /// The result's text without `/workspace/`, as an error if it is one.
    async fn call(&self, tool: &str, arguments: Value) -> Result<String, String> {
        self.chat.ask(&format!("!{tool} {arguments}")).await;
        let request = self.stack.model.last_request();
        let result = request.new_results()[0];
        let text = result.text.replace("/workspace/", "");
        if result.is_error { Err(text) } else { Ok(text) }
    }

    async fn file(&self, path: &str) -> Vec<u8> {
        self.chat.download(path).await.unwrap()
    }
}

fn utf16(text: &str, to_bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(to_bytes).collect()
}

/// The text as a model would copy it from `read`.
fn unnumbered(listing: &str) -> String {
    let lines = listing.lines().filter_map(|line| line.split_once('\t'));
    lines.map(|(_, line)| format!("{line}\n")).collect()
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "{parts:?} in {text:?}");
}
