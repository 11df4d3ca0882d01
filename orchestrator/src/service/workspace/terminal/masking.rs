//! Replaces each byte of a secret in a terminal's output with `*`, which keeps the offsets.

use std::sync::Arc;

use berth_api::sandbox::v1::{Terminal, TerminalOutput};

use crate::secrets::{Flow, Mask};

/// How much earlier output is read again on a resume, to find a secret that began in it.
const LOOKBACK_BYTES: i64 = 32 << 10;

pub struct Masker {
    mask: Arc<Mask>,
    flow: Flow,
    /// The offset of the next byte that `flow` releases.
    released: i64,
    /// The client has the output before this.
    wanted: i64,
}

impl Masker {
    pub fn new(mask: Arc<Mask>, wanted: i64) -> Self {
        Self { mask, flow: Flow::default(), released: 0, wanted }
    }

    /// The offset to ask the sandbox for. A negative one is left for it to refuse.
    pub fn read_from(&self) -> i64 {
        self.wanted - self.wanted.clamp(0, LOOKBACK_BYTES)
    }

    /// Returns the output that can be shown now.
    pub fn push(&mut self, output: TerminalOutput) -> Vec<TerminalOutput> {
        let mut shown = Vec::new();
        if output.offset != self.released.saturating_add(self.flow.held() as i64) {
            shown.extend(self.flush());
            self.flow = Flow::default();
            self.released = output.offset;
        }
        let data = self.flow.push(&self.mask, &output.data);
        shown.extend(self.release(data));
        shown
    }

    pub fn is_holding(&self) -> bool {
        self.flow.held() > 0
    }

    /// Returns what is held back. The rest of a short secret that this starts is still masked.
    pub fn flush(&mut self) -> Option<TerminalOutput> {
        let data = self.flow.finish(&self.mask);
        self.release(data)
    }

    pub fn describe(&self, mut terminal: Terminal) -> Terminal {
        self.mask.stars(&mut terminal.command);
        terminal
    }

    fn release(&mut self, mut data: Vec<u8>) -> Option<TerminalOutput> {
        let (start, length) = (self.released, data.len() as i64);
        self.released = start.saturating_add(length);
        data.drain(..self.wanted.saturating_sub(start).clamp(0, length) as usize);
        let offset = start.max(self.wanted);
        (!data.is_empty()).then(|| TerminalOutput { offset, data: data.into() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn masker(wanted: i64) -> Masker {
        Masker::new(Arc::new(Mask::new([7; 32], [("NAME", "correct-horse")])), wanted)
    }

    fn output(offset: i64, data: &'static str) -> TerminalOutput {
        TerminalOutput { offset, data: data.into() }
    }

    #[test]
    fn a_resume_inside_a_secret_shows_none_of_it() {
        let mut masker = masker(10);
        assert_eq!(masker.read_from(), 0);
        assert_eq!(masker.push(output(0, "$ correct-horse.\n")), [output(10, "*****.\n")]);
    }

    #[test]
    fn a_flush_shows_the_echo_of_a_key_and_masks_what_completes_a_secret() {
        let mut masker = masker(0);
        assert_eq!(masker.push(output(0, "$ c")), [output(0, "$ ")]);
        assert_eq!(masker.flush(), Some(output(2, "c")));
        assert_eq!(masker.push(output(3, "orrect-horse.\n")), [output(3, "************.\n")]);
    }

    #[test]
    fn a_gap_keeps_the_offsets_on_both_sides() {
        let mut masker = masker(0);
        masker.push(output(0, "$ c"));
        assert_eq!(masker.push(output(90, "!\n")), [output(2, "c"), output(90, "!\n")]);
    }

    #[test]
    fn flushing_after_every_byte_loses_none() {
        let text = "sk-ant-abc https://u:p@h AKIAQ3W5 -----BEGIN PRIVATE KEY-----\nMIIEvQIBADAN\n";
        let (mut masker, mut end) = (masker(0), 0);
        for index in 0..text.len() {
            let pushed = masker.push(output(index as i64, &text[index..=index]));
            for shown in pushed.into_iter().chain(masker.flush()) {
                assert_eq!(shown.offset, end);
                end += shown.data.len() as i64;
            }
        }
        assert_eq!(end, text.len() as i64);
    }
}
