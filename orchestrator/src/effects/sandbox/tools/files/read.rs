//! The `read` tool, which returns a text file with line numbers, or an image.

use std::fmt::Write;
use std::ops::RangeInclusive;

use berth_api::sandbox::v1::{ReadFileRequest, ReadFileResponse};
use berth_machine::{MAX_NESTED_RESULT_CHARACTERS, ToolOutput};

use super::Call;
use crate::effects::images;
use crate::fleet::CallError;
use crate::secrets::Mask;

/// How far into a file a range may reach.
const MAX_SCANNED_BYTES: i64 = 256 << 20;
/// More than the model is ever shown.
const MAX_KEPT_BYTES: usize = 1 << 20;
/// How much text on each side of a range is masked together with it. No secret is longer.
const MARGIN_BYTES: usize = 32 << 10;

pub async fn file(
    call: &Call<'_>,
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
        return Ok(match call.tools.images.save(&call.job.session, piece.data, 0).await {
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
    let (mut lines, mut offset) = (Lines::new(wanted, call.run.is_nested), 0);
    loop {
        lines.feed(&piece.data);
        offset += piece.data.len() as i64;
        let has_ended = offset >= piece.size_bytes || piece.data.is_empty();
        let is_whole = lines.are_complete() || has_ended;
        if is_whole || lines.kept.len() >= MAX_KEPT_BYTES || offset >= MAX_SCANNED_BYTES {
            let mut output = lines.render(&String::from_utf8_lossy(&lines.kept), is_whole);
            if let Some(why) = lines.why_inexact(&output.text, is_whole) {
                return Ok(ToolOutput::error(format!("{path} {why}; read it with open().")));
            }
            let masked = lines.masked(&call.job.secrets.mask, !has_ended);
            call.set_masked_text(&mut output, lines.render(&masked, is_whole).text);
            return Ok(output);
        }
        piece = fetch(call, path, offset).await?;
    }
}

async fn fetch(call: &Call<'_>, path: &str, offset: i64) -> Result<ReadFileResponse, CallError> {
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
    /// A cell may write back what it reads, so it gets either the exact lines or an error.
    is_for_cell: bool,
    /// The line that the next byte belongs to.
    current: i64,
    kept: Vec<u8>,
    before: Vec<u8>,
    after: Vec<u8>,
}

impl Lines {
    fn new(wanted: RangeInclusive<i64>, is_for_cell: bool) -> Self {
        let (kept, before, after) = Default::default();
        Self { wanted, is_for_cell, current: 1, kept, before, after }
    }

    fn feed(&mut self, piece: &[u8]) {
        for part in piece.split_inclusive(|byte| *byte == b'\n') {
            if self.wanted.contains(&self.current) {
                self.kept.extend_from_slice(part);
            } else if self.current < *self.wanted.start() {
                self.before.extend_from_slice(part);
            } else if self.after.len() < MARGIN_BYTES {
                self.after.extend_from_slice(part);
            }
            self.current += i64::from(part.ends_with(b"\n"));
        }
        self.before.drain(..self.before.len().saturating_sub(MARGIN_BYTES));
    }

    fn are_complete(&self) -> bool {
        self.current > *self.wanted.end()
    }

    /// The range with secrets masked. This happens before lines are numbered, and includes the
    /// margins, so that a multi-line secret is found. Masking preserves line breaks.
    fn masked(&self, mask: &Mask, is_cut: bool) -> String {
        let all = [&self.before[..], &self.kept, &self.after].concat();
        let masked = mask.excerpt(&String::from_utf8_lossy(&all), is_cut);
        let count = |bytes: &[u8]| bytes.split_inclusive(|byte| *byte == b'\n').count();
        masked.split_inclusive('\n').skip(count(&self.before)).take(count(&self.kept)).collect()
    }

    fn why_inexact(&self, rendered: &str, is_whole: bool) -> Option<&'static str> {
        if !self.is_for_cell {
            None
        } else if !is_whole || rendered.chars().nth(MAX_NESTED_RESULT_CHARACTERS).is_some() {
            Some("is too long for one result")
        } else {
            str::from_utf8(&self.kept).is_err().then_some("is not UTF-8")
        }
    }

    fn render(&self, kept: &str, is_whole: bool) -> ToolOutput {
        let mut text = String::new();
        for (line, number) in kept.split_inclusive('\n').zip(self.wanted.clone()) {
            let _infallible = if self.is_for_cell {
                write!(text, "{number:>6}\t{line}")
            } else {
                writeln!(text, "{number:>6}\t{}", line.lines().next().unwrap_or_default())
            };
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
    fn a_range_does_not_depend_on_chunk_boundaries() {
        let file = "one\ntwö\nthree\nfour".as_bytes();
        for size in 1..=file.len() {
            let mut lines = Lines::new(2..=3, false);
            file.chunks(size).for_each(|piece| lines.feed(piece));
            let masked = lines.masked(&Mask::new([0; 32], []), false);
            assert_eq!(lines.render(&masked, true), ToolOutput::ok("     2\ttwö\n     3\tthree\n"));
        }
    }
}
