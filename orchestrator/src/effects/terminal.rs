//! Turns a program's output into the text that a person would last see on a terminal.
//!
//! This masks only what rendering would make unrecognisable, so the text must still be masked as
//! usual.

use berth_api::sandbox::v1::CondensedOutput;
use berth_terminal::{Printable, Screen, is_plain, printable};

use crate::secrets::{Flow, Mask};

/// With both ends, more than a sandbox returns for one stream.
const MAX_END_BYTES: usize = 1 << 20;
/// No secret is longer, and condensed output is exact for at least this much of its end.
const MAX_HELD_BYTES: usize = 32 << 10;

pub fn render(mask: &Mask, text: &mut String) {
    if !is_plain(text.as_bytes()) {
        *text = render_bytes(mask, text.as_bytes());
    }
}

pub fn render_bytes(mask: &Mask, output: &[u8]) -> String {
    let mut screen = Screen::new(MAX_END_BYTES);
    screen.feed(output);
    mask.rendered(screen.finish())
}

/// The text of a running program, and the offset to continue from. A tail that may be the start of
/// a secret, a code or a character is left for next time.
pub fn render_so_far(mask: &Mask, output: &CondensedOutput) -> (String, i64) {
    let CondensedOutput { data, next_offset } = output;
    let recent = data.len().saturating_sub(MAX_HELD_BYTES);
    let Printable { text, offsets } = printable(&data[recent..]);
    let mut flow = Flow::default();
    flow.push_with_placeholders(mask, text.as_bytes());
    let (shown, held) = data.split_at(recent + offsets[text.len() - flow.held()]);
    (render_bytes(mask, shown), next_offset.saturating_sub(held.len() as i64).max(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_pause_splits_a_secret_a_code_or_a_character() {
        let mask = Mask::new([7; 32], [("NAME", "correct-horse")]);
        let output = "é \x1b]0;title\x07\x1b[1mcorr\x1b[0mect-horse €.\n".as_bytes();
        for end in 0..output.len() {
            let data = output[..end].to_vec().into();
            let (first, offset) =
                render_so_far(&mask, &CondensedOutput { data, next_offset: end as i64 });
            let rest = render_bytes(&mask, &output[offset as usize..]);
            assert!(first.contains("correct-horse") || rest.contains("correct-horse"), "{end}");
            assert_eq!(first + &rest, "é correct-horse €.\n");
        }
    }
}
