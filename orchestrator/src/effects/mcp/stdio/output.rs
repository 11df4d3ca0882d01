//! Parses a server's output into messages, one per line, with bounded memory.

use berth_api::sandbox::v1::stream_execution_response::Update;
use berth_api::sandbox::v1::{ExecResponse, Output, StreamExecutionResponse};
use rmcp::model::{JsonRpcMessage, ServerJsonRpcMessage};
use tokio::sync::mpsc::Sender;
use tonic::Streaming;

use crate::effects::mcp::Disconnect;

/// The same as a message over HTTP. The sandbox buffers less, but blocks the server while this reads.
pub const MAX_LINE_BYTES: usize = 16 << 20;
/// The most output, on both streams together, between two responses.
pub const MAX_BYTES_WITHOUT_RESPONSE: usize = 24 << 20;
const MAX_QUOTED_BYTES: usize = 2 << 10;

/// Forwards messages until the output ends or exceeds a limit.
pub async fn forward(
    mut updates: Streaming<StreamExecutionResponse>,
    sender: &Sender<ServerJsonRpcMessage>,
) -> Disconnect {
    let mut lines = Lines::default();
    let mut since_response = 0;
    while since_response <= MAX_BYTES_WITHOUT_RESPONSE {
        let output = match updates.message().await.map(|response| response?.update) {
            Ok(Some(Update::Stdout(output))) => output,
            Ok(Some(Update::Stderr(output))) => {
                since_response += output.data.len();
                continue;
            }
            Ok(Some(Update::Exec(result))) => return exited(&result),
            Ok(_) => return Disconnect::StreamEnded,
            Err(status) => return Disconnect::StreamFailed(status),
        };
        since_response += output.data.len();
        let Some(messages) = lines.feed(&output) else { return Disconnect::LineTooLong };
        for message in messages {
            if matches!(message, JsonRpcMessage::Response(_) | JsonRpcMessage::Error(_)) {
                since_response = 0;
            }
            drop(sender.send(message).await);
        }
    }
    Disconnect::TooMuchOutput
}

fn exited(result: &ExecResponse) -> Disconnect {
    // Quote whole lines only: part of a secret would not be masked.
    let mut stderr = String::new();
    for line in result.stderr.lines().rev() {
        if stderr.len() + line.len() + 1 > MAX_QUOTED_BYTES {
            break;
        }
        stderr = format!("\n{line}{stderr}");
    }
    Disconnect::Exited { code: result.exit_code, stderr: stderr.trim_end().into() }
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
    fn messages_do_not_depend_on_chunk_boundaries() {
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
