//! Stand-ins: what the model and the log have in place of a secret.
//!
//! A stand-in is `[masked-secret:LABEL:TAG]`. The label names the vault's secret or the kind of
//! key, and the tag tells one value from another. A call that holds one would run with text that
//! its author did not mean, so it is refused, unless `write` or `edit` can put the value back.

use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

use crate::calls::OpenCall;
use crate::context::layers;
use crate::seams::{Ruling, Verdict, notice_ahead};
use crate::tools::{Builtin, Source, parse_arguments};
use crate::turn::Turn;
use crate::{State, text_of};

pub const TAG_DIGITS: usize = 12;
pub(crate) const EXPLANATION: &str = include_str!("context/masking.txt");
const MARK: &str = "masked-secret:";

/// Looser than what [`format`] makes, so that one that was copied badly is noticed too.
static SHAPE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(&format!(r"\[?{MARK}[A-Za-z0-9_-]{{1,64}}:([0-9a-f]{{6,}})\]?"))
        .expect("the pattern is valid")
});

/// One stand-in in a text.
pub struct StandIn<'a> {
    pub range: Range<usize>,
    pub text: &'a str,
    pub tag: &'a str,
}

pub fn format(label: &str, tag: &str) -> String {
    format!("[{MARK}{label}:{tag}]")
}

pub fn find(text: &str) -> impl Iterator<Item = StandIn<'_>> {
    SHAPE.captures_iter(text).filter_map(|parts| {
        let (whole, tag) = (parts.get(0)?, parts.get(1)?);
        Some(StandIn { range: whole.range(), text: whole.as_str(), tag: tag.as_str() })
    })
}

impl StandIn<'_> {
    /// Whether it has both brackets, so that it is clear which text it covers.
    pub fn is_whole(&self) -> bool {
        self.text.starts_with('[') && self.text.ends_with(']')
    }

    /// Why a call that holds it is not run.
    pub fn refusal(&self) -> String {
        format!(
            "{} is a stand-in for a secret, not its value. It is restored only when you copy it \
             exactly into a write or edit of a file that holds the secret. Use the secret's \
             environment variable if it has one, or have a command read it from where it is.",
            self.text
        )
    }
}

pub(crate) fn gate(_: &State, turn: &Turn, open: &OpenCall, arguments_json: &str) -> Verdict {
    if !arguments_json.contains(MARK) {
        return Verdict::Allow;
    }
    let mut arguments = parse_arguments(arguments_json).unwrap_or_default();
    match turn.catalog.get(&open.call.name).map(|tool| &tool.source) {
        // These take words for a reader, in which a stand-in means what it did for the writer.
        Some(Source::Session(_)) => return Verdict::Allow,
        Some(Source::Client) if open.call.name == Builtin::AskUser.name() => return Verdict::Allow,
        // The rest is checked against the file when the call runs.
        Some(Source::Sandbox(Builtin::Write | Builtin::Edit)) => {
            arguments.retain(|name, _| name == "file_path")
        }
        _ => {}
    }
    match find(&Value::Object(arguments).to_string()).next() {
        Some(stand_in) => Verdict::Refuse(format!("Not run: {}", stand_in.refusal())),
        None => Verdict::Allow,
    }
}

/// An agent with no tools has nothing on stand-ins in its prompt, and is told when it meets one.
pub(crate) fn tell(state: &State, turn: &Turn) -> Ruling {
    if layers::has_tools(turn) {
        return Ruling::Pass;
    }
    let mut is_due = false;
    for message in state.conversation.messages() {
        let text = text_of(&message.content);
        if text.contains(EXPLANATION.trim()) {
            return Ruling::Pass;
        }
        is_due |= find(&text).next().is_some();
    }
    if is_due {
        Ruling::Emit(vec![notice_ahead("masking", EXPLANATION.trim())])
    } else {
        Ruling::Pass
    }
}
