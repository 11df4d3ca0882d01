//! `read`: a text file with line numbers, or an image.

use std::fmt::Write;
use std::ops::RangeInclusive;

use berth_api::sandbox::v1::{ReadFileRequest, ReadFileResponse};
use berth_machine::ToolOutput;

use super::{Call, images};
use crate::fleet::CallError;

/// How far into a file a range may reach.
const MAX_SCANNED_BYTES: i64 = 256 << 20;
/// More than the model is ever shown.
const MAX_KEPT_BYTES: usize = 1 << 20;

pub async fn file(
    call: &Call,
    path: &str,
    view_range: Option<[i64; 2]>,
) -> Result<ToolOutput, CallError> {
    let wanted = match view_range.unwrap_or([1, -1]) {
        [first, last] if last <= 0 => first.max(1)..=i64::MAX,
        [first, last] if first <= last => first.max(1)..=last,
        range => {
            return Ok(ToolOutput::error(format!("view_range {range:?} ends before it starts.")));
        }
    };
    let mut piece = fetch(call, path, 0).await?;
    if images::is_image(&piece.data) && piece.data.len() as i64 == piece.size_bytes {
        return Ok(match images::keep(&call.job, piece.data, 0).await {
            Ok(image) => {
                ToolOutput { images: vec![image], ..ToolOutput::ok(format!("The image {path}.")) }
            }
            Err(problem) => ToolOutput::error(format!("{path} is not shown: {problem}.")),
        });
    }
    if piece.data.contains(&0) {
        return Ok(ToolOutput::error(format!(
            "{path} is not text ({} bytes); inspect it with bash or python.",
            piece.size_bytes
        )));
    }
    let (mut lines, mut offset) = (Lines::new(wanted), 0);
    loop {
        lines.feed(&piece.data);
        offset += piece.data.len() as i64;
        if lines.are_complete() || offset >= piece.size_bytes || piece.data.is_empty() {
            return Ok(lines.render(true));
        }
        if lines.kept.len() >= MAX_KEPT_BYTES || offset >= MAX_SCANNED_BYTES {
            return Ok(lines.render(false));
        }
        piece = fetch(call, path, offset).await?;
    }
}

async fn fetch(call: &Call, path: &str, offset: i64) -> Result<ReadFileResponse, CallError> {
    let request = ReadFileRequest {
        sandbox_id: call.run.sandbox.sandbox_id.clone(),
        path: path.into(),
        offset,
        limit: 0,
    };
    Ok(call
        .send(request, |mut client, request| async move { client.read_file(request).await })
        .await?
        .into_inner())
}

/// Keeps a range of lines from a file that arrives in pieces.
struct Lines {
    wanted: RangeInclusive<i64>,
    /// The line that the next byte belongs to.
    current: i64,
    kept: Vec<u8>,
}

impl Lines {
    fn new(wanted: RangeInclusive<i64>) -> Self {
        Self { wanted, current: 1, kept: Vec::new() }
    }

    fn feed(&mut self, piece: &[u8]) {
        for part in piece.split_inclusive(|byte| *byte == b'\n') {
            if self.wanted.contains(&self.current) {
                self.kept.extend_from_slice(part);
            }
            self.current += i64::from(part.ends_with(b"\n"));
        }
    }

    fn are_complete(&self) -> bool {
        self.current > *self.wanted.end()
    }

    fn render(self, is_whole: bool) -> ToolOutput {
        let mut text = String::new();
        for (line, number) in String::from_utf8_lossy(&self.kept).lines().zip(self.wanted.clone()) {
            let _infallible = writeln!(text, "{number:>6}\t{line}");
        }
        match (is_whole, text.is_empty(), *self.wanted.start()) {
            (false, ..) => {
                ToolOutput::ok(text + "[The file goes on; use view_range, grep or bash.]")
            }
            (true, true, 1) => ToolOutput::ok("[The file is empty.]"),
            (true, true, first) => ToolOutput::error(format!("The file ends before line {first}.")),
            (true, false, _) => ToolOutput::ok(text),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_is_the_same_wherever_the_pieces_break() {
        let file = "one\ntwö\nthree\nfour".as_bytes();
        for size in 1..=file.len() {
            let mut lines = Lines::new(2..=3);
            file.chunks(size).for_each(|piece| lines.feed(piece));
            assert_eq!(lines.render(true), ToolOutput::ok("     2\ttwö\n     3\tthree\n"));
        }
    }
}
