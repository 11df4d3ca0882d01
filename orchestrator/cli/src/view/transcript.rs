//! Shows a turn as it happens. Live output may have gaps, so the event that ends each call fills in
//! what was not shown.

use std::collections::{HashMap, HashSet};

use berth_api::v1::{
    CellCalledTool, Delta, ModelCallFinished, ToolCall, ToolCallFinished, content_block::Block,
    delta::Content, event::Kind, stream_events_response::Update,
};

use super::{
    Decoder, OUTPUT_MARGIN,
    format::{LINE_CHARACTERS, truncate, turn_result},
    image, milestone, one_line, tool_call, waits, write_stderr,
};

/// How many lines of a tool's output are shown as they come, and how many more at its end.
const LIVE_LINES: usize = 40;
const FINAL_LINES: usize = 20;
const PLACEHOLDER_START: &str = "[masked-secret:";

#[derive(Default)]
pub struct Transcript {
    visible: bool,
    unwritten: String,
    mid_line: bool,
    reply: Reply,
    /// The calls that the model asked for and that have not been shown, by id.
    requested: HashMap<String, ToolCall>,
    /// The running calls, by the event that started each.
    running: HashMap<i64, ToolOutput>,
    /// The unfinished calls that a cell made. Their output is not shown, since the cell prints what
    /// it needs.
    nested: HashSet<String>,
}

/// The model call in flight.
#[derive(Default)]
struct Reply {
    start_sequence: i64,
    shown: String,
    thinking: bool,
}

#[derive(Default)]
struct ToolOutput {
    stdout: Lines,
    stderr: Lines,
    shown: Vec<String>,
}

/// Splits one output stream into lines. It yields nothing after the first gap.
#[derive(Default)]
struct Lines {
    offset: i64,
    decoder: Decoder,
    unfinished: String,
}

impl Lines {
    fn complete(&mut self, offset: i64, bytes: &[u8]) -> String {
        if offset != self.offset {
            return String::new();
        }
        self.offset += bytes.len() as i64;
        self.unfinished += &self.decoder.text(bytes);
        let lines = self.unfinished.drain(..self.unfinished.rfind('\n').map_or(0, |at| at + 1));
        let lines = lines.collect();
        self.unfinished = truncate(&self.unfinished, LINE_CHARACTERS + 1);
        lines
    }
}

impl Transcript {
    pub fn new(visible: bool) -> Self {
        Self { visible, ..Self::default() }
    }

    pub fn show(&mut self, update: &Update) {
        self.render(update);
        self.flush();
    }

    /// Shows a note from Berth itself, in brackets.
    pub fn note(&mut self, text: &str) {
        self.line(&format!("[{text}]"));
        self.flush();
    }

    fn flush(&mut self) {
        if self.visible {
            write_stderr(&self.unwritten);
        }
        self.unwritten.clear();
    }

    fn render(&mut self, update: &Update) {
        let event = match update {
            Update::Delta(delta) => return self.delta(delta),
            Update::Event(event) => event,
        };
        match &event.kind {
            Some(Kind::ModelCallStarted(_)) => {
                self.reply = Reply { start_sequence: event.sequence, ..Reply::default() };
            }
            Some(Kind::ModelCallFinished(finished)) => self.finish_reply(finished),
            Some(Kind::ModelCallFailed(failed)) => {
                let shown = std::mem::take(&mut self.reply).shown;
                let suffix = if shown.is_empty() { "" } else { ", so the text above is void" };
                let (subject, kind) = (format!("the model call failed{suffix}"), failed.failure());
                self.line(&waits::failure(&subject, kind, &failed.error, failed.retry, event.time));
            }
            // A side call's last failure is reported by whatever made the call.
            Some(Kind::SideCallFinished(it)) if it.retry.is_some() => {
                let subject = "outside the conversation";
                self.line(&waits::failure(subject, it.failure(), &it.error, it.retry, event.time));
            }
            Some(Kind::CellCalledTool(nested)) => self.start_nested_call(nested),
            Some(Kind::ToolCallStarted(started)) if self.nested.contains(&started.call_id) => {}
            // The list that follows says all that the call does.
            Some(Kind::ToolCallStarted(started)) if started.name == "todo_write" => {
                self.requested.remove(&started.call_id);
            }
            Some(Kind::ToolCallStarted(started)) => {
                self.show_call(&started.call_id);
                self.running.insert(event.sequence, ToolOutput::default());
            }
            Some(Kind::ToolCallFinished(finished)) => self.finish_tool_call(finished),
            // These describe the sandbox to the model. `SurveyFinished` is the short form.
            Some(Kind::NoticeAdded(notice)) if notice.topic.starts_with("surroundings/") => {}
            Some(Kind::NoticeAdded(notice)) => {
                let text = notice.text.trim();
                let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
                self.line(&format!("[{}]", bare.unwrap_or(text)));
            }
            Some(Kind::OutputReleased(released)) => self.line(released.text.trim_end()),
            Some(Kind::HookAnswered(hook)) if !hook.error.is_empty() => {
                self.line(&format!("[a hook gave no answer: {}]", hook.error));
            }
            Some(Kind::TurnEnded(result)) => {
                self.running.clear();
                self.line(&turn_result(result));
            }
            Some(kind) => {
                if let Kind::ThreadStarted(started) = kind {
                    self.show_call(&started.call_id);
                }
                milestone(kind).iter().for_each(|line| self.line(line));
            }
            None => {}
        }
    }

    fn delta(&mut self, Delta { start_sequence, offset, content }: &Delta) {
        let in_reply = *start_sequence == self.reply.start_sequence;
        let output = self.running.get_mut(start_sequence).filter(|it| it.shown.len() < LIVE_LINES);
        let (lines, shown) = match (content, output) {
            (Some(Content::Text(text)), _) if in_reply => {
                if *offset == self.reply.shown.len() as i64 {
                    self.reply.shown += text;
                    self.text(text);
                }
                return;
            }
            (Some(Content::Reasoning(_)), _) if in_reply && !self.reply.thinking => {
                self.reply.thinking = true;
                return self.line("[thinking]");
            }
            (Some(Content::Stdout(bytes)), Some(output)) => {
                (output.stdout.complete(*offset, bytes), &mut output.shown)
            }
            (Some(Content::Stderr(bytes)), Some(output)) => {
                (output.stderr.complete(*offset, bytes), &mut output.shown)
            }
            _ => return,
        };
        let lines: Vec<_> = lines.lines().take(LIVE_LINES - shown.len()).map(output_line).collect();
        shown.extend(lines.clone());
        lines.iter().for_each(|line| self.line(line));
    }

    fn finish_reply(&mut self, finished: &ModelCallFinished) {
        let mut whole = String::new();
        for content in &finished.content {
            match &content.block {
                Some(Block::Text(text)) => whole += text,
                Some(Block::ToolCall(call)) => {
                    self.requested.insert(call.call_id.clone(), call.clone());
                }
                _ => {}
            }
        }
        let shown = std::mem::take(&mut self.reply).shown;
        match whole.strip_prefix(&shown) {
            Some(rest) => self.text(rest),
            None if shown.trim() == whole.trim() => {}
            None => {
                self.line("[the text above is void]");
                self.text(&whole);
            }
        }
        self.end_line();
    }

    fn show_call(&mut self, call_id: &str) {
        if let Some(call) = self.requested.remove(call_id) {
            self.line(&tool_call(&call));
        }
    }

    fn start_nested_call(&mut self, nested: &CellCalledTool) {
        let Some(call) = &nested.call else { return };
        self.nested.insert(call.call_id.clone());
        match usize::try_from(nested.index).unwrap_or_default() {
            ..=LIVE_LINES => {
                self.line(&format!("  {}", one_line(&tool_call(call), LINE_CHARACTERS)))
            }
            index if index == LIVE_LINES + 1 => self.line("  → …"),
            _ => {}
        }
    }

    fn finish_tool_call(&mut self, finished: &ToolCallFinished) {
        let Some(result) = &finished.result else { return };
        if !finished.parent_call_id.is_empty() {
            self.nested.remove(&result.call_id);
            return;
        }
        self.show_call(&result.call_id);
        let mut shown = self.running.remove(&finished.start_sequence).unwrap_or_default().shown;
        let unseen = result
            .text
            .lines()
            .filter(|line| position_among(&shown, line).map(|at| shown.swap_remove(at)).is_none());
        let rest: Vec<_> = unseen.map(output_line).collect();
        let skipped = rest.len().saturating_sub(FINAL_LINES);
        if skipped > 0 {
            self.line(&format!("{OUTPUT_MARGIN}… {skipped} more lines"));
        }
        rest[skipped..].iter().for_each(|line| self.line(line));
        result.images.iter().for_each(|it| self.line(&image(it)));
    }

    fn text(&mut self, text: &str) {
        self.unwritten += text;
        self.mid_line = text.chars().last().map_or(self.mid_line, |last| last != '\n');
    }

    fn end_line(&mut self) {
        if self.mid_line {
            self.text("\n");
        }
    }

    fn line(&mut self, line: &str) {
        self.end_line();
        self.text(line);
        self.text("\n");
    }
}

fn output_line(line: &str) -> String {
    format!("{OUTPUT_MARGIN}{}", truncate(last_state(line), LINE_CHARACTERS))
}

/// The text after the last carriage return, which is a progress bar's final state.
fn last_state(line: &str) -> &str {
    line.trim_end_matches('\r').rsplit('\r').next().unwrap_or_default()
}

/// Finds a line of a result among those shown live. A live line has asterisks where the result has
/// a secret placeholder.
fn position_among(shown: &[String], line: &str) -> Option<usize> {
    let exact = output_line(line);
    shown.iter().position(|it| *it == exact).or_else(|| {
        let (start, rest) = last_state(line).split_once(PLACEHOLDER_START)?;
        let rest = rest.split(PLACEHOLDER_START).filter_map(|part| Some(part.split_once(']')?.1));
        let bare = |text: &str| text.replace(|it: char| it == '*' || it.is_whitespace(), "");
        let line = bare(&String::from_iter([OUTPUT_MARGIN, start].into_iter().chain(rest)));
        shown.iter().position(|live| {
            let is_start = |start: &str| line.starts_with(&bare(start));
            live.contains('*') && bare(live) == line || live.strip_suffix('…').is_some_and(is_start)
        })
    })
}

#[cfg(test)]
mod tests;
