//! A server's output as messages, one a line.

use berth_api::sandbox::v1::stream_execution_response::Update;
use berth_api::sandbox::v1::{ExecResponse, Output, StreamExecutionResponse};
use rmcp::model::{JsonRpcMessage, ServerJsonRpcMessage};
use tokio::sync::mpsc::Sender;
use tonic::Streaming;

/// What the sandbox keeps for a reader that is behind. A longer line would arrive only by luck.
const MAX_LINE_BYTES: usize = 2 << 20;
/// On both streams, between two answers.
const MAX_CHATTER_BYTES: usize = 16 << 20;
const MAX_QUOTED_BYTES: usize = 2 << 10;
const LOST: &str = "contact with its sandbox was lost";

pub enum End {
    /// It has exited, or is out of reach.
    Gone(String),
    Flooded(String),
}

/// Passes messages on until there can be no more, and says why.
pub async fn forward(
    mut updates: Streaming<StreamExecutionResponse>,
    sender: &Sender<ServerJsonRpcMessage>,
) -> End {
    let (mut lines, mut chatter) = (Lines::default(), 0);
    while chatter <= MAX_CHATTER_BYTES {
        let output = match updates.message().await.map(|response| response?.update) {
            Ok(Some(Update::Stdout(output))) => output,
            Ok(Some(Update::Stderr(output))) => {
                chatter += output.data.len();
                continue;
            }
            Ok(Some(Update::Exec(result))) => return End::Gone(exit(&result)),
            Ok(_) => return End::Gone(LOST.into()),
            Err(status) => return End::Gone(format!("{LOST}: {}", status.message())),
        };
        chatter += output.data.len();
        let Some(messages) = lines.feed(&output) else {
            let limit = MAX_LINE_BYTES >> 20;
            return End::Flooded(format!("it flooded its output; a message may have {limit} MiB"));
        };
        for message in messages {
            if matches!(message, JsonRpcMessage::Response(_) | JsonRpcMessage::Error(_)) {
                chatter = 0;
            }
            drop(sender.send(message).await);
        }
    }
    let limit = MAX_CHATTER_BYTES >> 20;
    End::Flooded(format!("it flooded its output with over {limit} MiB and no answer"))
}

fn exit(result: &ExecResponse) -> String {
    // Whole lines only: part of a secret would not be masked.
    let mut room = MAX_QUOTED_BYTES;
    let fits = |line: &&str| room.checked_sub(line.len() + 1).map(|left| room = left).is_some();
    let mut last = Vec::from_iter(result.stderr.lines().rev().take_while(fits));
    last.reverse();
    format!("it exited with code {}\n{}", result.exit_code, last.join("\n")).trim_end().into()
}

#[derive(Default)]
struct Lines {
    unfinished: Vec<u8>,
    offset: i64,
}

impl Lines {
    /// `None` if bytes were lost or a line is too long. Other lines, such as banners, are skipped.
    fn feed(&mut self, output: &Output) -> Option<Vec<ServerJsonRpcMessage>> {
        if output.offset != self.offset {
            return None;
        }
        self.offset += output.data.len() as i64;
        let mut messages = Vec::new();
        for part in output.data.split_inclusive(|byte| *byte == b'\n') {
            self.unfinished.extend_from_slice(part);
            if self.unfinished.len() > MAX_LINE_BYTES {
                return None;
            }
            if part.ends_with(b"\n") {
                messages.extend(serde_json::from_slice(&std::mem::take(&mut self.unfinished)).ok());
            }
        }
        Some(messages)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_are_the_same_wherever_the_pieces_break() {
        let ping = r#"{"jsonrpc":"2.0","id":"é","method":"ping"}"#;
        let text = format!("Starting\n{ping}\r\n\n{ping}\n{ping}");
        for size in 1..=text.len() {
            let mut lines = Lines::default();
            let counts = text.as_bytes().chunks(size).enumerate().map(|(index, piece)| {
                let output = Output { offset: (index * size) as i64, data: piece.to_vec().into() };
                lines.feed(&output).unwrap().len()
            });
            assert_eq!(counts.sum::<usize>(), 2);
        }
        assert!(Lines::default().feed(&Output { offset: 1, data: "\n".into() }).is_none());
    }
}
