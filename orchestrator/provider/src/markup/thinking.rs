//! Separates a model's thinking and commentary from its answer, as the text streams in.
//!
//! Thinking is between tags, or before a lone closing tag if the chat template wrote the opening
//! one. Harmony, the format of gpt-oss, has a channel for each of the three. The result does not
//! depend on how the text is cut into deltas: what may be a tag is held back until that is decided.

use std::mem;

use super::calls;
use super::quoting::{Place, Quoting, continues_sentence};

struct Tags {
    open: &'static str,
    close: &'static str,
    /// Whether an answer in XML could use it too. Such a tag counts only if it begins the reply.
    is_ordinary: bool,
}

const TAGS: &[Tags] = &[
    Tags { open: "<think>", close: "</think>", is_ordinary: false },
    Tags { open: "<thinking>", close: "</thinking>", is_ordinary: false },
    Tags { open: "<seed:think>", close: "</seed:think>", is_ordinary: false },
    Tags { open: "[THINK]", close: "[/THINK]", is_ordinary: false },
    Tags { open: "◁think▷", close: "◁/think▷", is_ordinary: false },
    Tags { open: "<|channel>thought", close: "<channel|>", is_ordinary: false },
    Tags { open: "<|START_THINKING|>", close: "<|END_THINKING|>", is_ordinary: false },
    Tags { open: "<|begin_of_thought|>", close: "<|end_of_thought|>", is_ordinary: false },
    Tags { open: "<thought>", close: "</thought>", is_ordinary: true },
    Tags { open: "<reasoning>", close: "</reasoning>", is_ordinary: true },
];

const HARMONY_STARTS: [&str; 2] = ["<|start|>", "<|channel|>"];
const HARMONY_BODY: &str = "<|message|>";
const HARMONY_ENDS: &[&str] = &["<|end|>", "<|return|>", "<|call|>"];
/// Ends thinking whose header was in the chat template.
const HARMONY_NEXT: &str = "<|end|><|start|>assistant";
/// What is left around the thinking if the server removes Harmony's tokens.
const BARE_ANALYSIS: &str = "analysis";
const BARE_FINAL: &str = "assistantfinal";

/// After a tag, these show that it is the subject of a sentence.
const MENTIONS: [&str; 10] = [
    " tag", " token", " block", " and ", " is ", " opens", " starts", " closes", " ends", " marks",
];
/// How much of the text after a tag can decide what the tag is.
const LOOKAHEAD_BYTES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Channel {
    Answer,
    Commentary,
    Reasoning,
    /// Text that begins as a tool call does. It is not searched for tags.
    Call,
}

pub(crate) enum Piece {
    Text(Channel, String),
    /// What was taken for the answer so far was thinking.
    Retraction,
}

/// A whole text, by channel.
#[derive(Default)]
pub(crate) struct Split {
    pub reasoning: String,
    pub commentary: String,
    /// With any printed tool calls.
    pub answer: String,
}

pub(crate) fn split(text: &str, follows_reasoning: bool) -> Split {
    let mut splitter = Splitter::new(follows_reasoning);
    let mut split = Split::default();
    for piece in splitter.push(text).into_iter().chain(splitter.finish()) {
        match piece {
            Piece::Text(Channel::Answer | Channel::Call, text) => split.answer += &text,
            Piece::Text(Channel::Commentary, text) => split.commentary += &text,
            Piece::Text(Channel::Reasoning, text) => split.reasoning += &text,
            Piece::Retraction => split.reasoning += &mem::take(&mut split.answer),
        }
    }
    split
}

#[derive(Clone, Copy, Default)]
enum State {
    /// Only white space has come since the start, or since the last closing tag.
    #[default]
    Start,
    Answer,
    /// In a Harmony message's header.
    Header,
    /// In a channel that any of these tags ends.
    Inside(Channel, &'static [&'static str]),
}

#[derive(Default)]
pub(crate) struct Splitter {
    state: State,
    quoting: Quoting,
    /// Text that has not been read, since it may begin a tag.
    unread: String,
    /// The white space of `State::Start`, or the header of `State::Header`.
    held: String,
    /// The first few characters of the answer.
    head: String,
    has_seen_tag: bool,
    /// Whether the reply's thinking had a start of its own, so that the chat template opened none.
    has_own_start: bool,
    /// Whether the answer has mentioned an opening tag, to which the next closing one belongs.
    is_mention_open: bool,
    pieces: Vec<Piece>,
}

/// More text is needed to tell whether there is a tag.
struct Undecided;

/// The text from some position on.
#[derive(Clone, Copy)]
struct Rest<'a> {
    text: &'a str,
    is_whole: bool,
}

impl<'a> Rest<'a> {
    /// What follows `tag`, if the text starts with it.
    fn after(self, tag: &str) -> Result<Option<&'a str>, Undecided> {
        let after = self.text.strip_prefix(tag);
        let needs_more = match after {
            Some(after) if after.starts_with(' ') => after.len() < LOOKAHEAD_BYTES,
            Some(after) => after.is_empty(),
            None => tag.starts_with(self.text),
        };
        if needs_more && !self.is_whole { Err(Undecided) } else { Ok(after) }
    }

    /// Whether the text starts with `tag`, and does not go on to describe it.
    fn uses(self, tag: &str) -> Result<bool, Undecided> {
        Ok(self.after(tag)?.is_some_and(|after| !describes_tag(after)))
    }
}

fn describes_tag(after: &str) -> bool {
    MENTIONS.iter().any(|words| after.starts_with(words))
}

impl Splitter {
    /// `follows_reasoning` is whether the server has sent reasoning in a field of its own.
    pub fn new(follows_reasoning: bool) -> Self {
        Self { has_own_start: follows_reasoning, ..Self::default() }
    }

    pub fn push(&mut self, more: &str) -> Vec<Piece> {
        self.unread.push_str(more);
        self.read(false);
        mem::take(&mut self.pieces)
    }

    pub fn finish(mut self) -> Vec<Piece> {
        self.read(true);
        let held = mem::take(&mut self.held);
        match self.state {
            State::Start if !self.has_seen_tag => self.emit(Channel::Answer, &held),
            State::Header if channel_of(&held) == Channel::Call => self.emit(Channel::Call, &held),
            State::Header => self.emit(Channel::Reasoning, &held),
            State::Start | State::Answer | State::Inside(..) => {}
        }
        self.pieces
    }

    fn read(&mut self, is_whole: bool) {
        let unread = mem::take(&mut self.unread);
        let mut text = unread.as_str();
        while let Some(c) = text.chars().next() {
            let Ok(length) = self.step(c, Rest { text, is_whole }) else { break };
            text = &text[length..];
        }
        self.unread = text.to_owned();
    }

    /// Reads a tag or the character `c`, or only changes the state. Returns the bytes read.
    fn step(&mut self, c: char, rest: Rest) -> Result<usize, Undecided> {
        let tag = match self.state {
            State::Start if c.is_whitespace() => None,
            State::Start => Some(self.begin(rest)?),
            State::Answer if matches!(c, '<' | '[' | '◁' | 'a') => self.tag_in_answer(rest)?,
            State::Answer => None,
            State::Header => self.end_of_header(rest)?,
            State::Inside(channel, ends) => self.end_of_channel(channel, ends, rest)?,
        };
        if let Some(length) = tag {
            return Ok(length);
        }
        match self.state {
            State::Start | State::Header => self.held.push(c),
            State::Answer => self.emit(Channel::Answer, &rest.text[..c.len_utf8()]),
            State::Inside(channel, _) => self.emit(channel, &rest.text[..c.len_utf8()]),
        }
        if matches!(self.state, State::Answer) && self.head.len() < BARE_ANALYSIS.len() {
            self.head.push(c);
        }
        Ok(c.len_utf8())
    }

    /// Leaves `State::Start`.
    fn begin(&mut self, rest: Rest) -> Result<usize, Undecided> {
        for tags in TAGS {
            if rest.uses(tags.open)? {
                return Ok(self.open(tags));
            }
        }
        for start in HARMONY_STARTS {
            if rest.uses(start)? {
                self.enter(State::Header);
                return Ok(0);
            }
        }
        for start in calls::RUNNABLE_STARTS {
            if rest.uses(start)? {
                self.enter(State::Inside(Channel::Call, &[]));
                return Ok(0);
            }
        }
        for tags in TAGS {
            if rest.uses(tags.close)? {
                self.enter(State::Start);
                return Ok(tags.close.len());
            }
        }
        // The blank lines after a tag are not the answer's, but its first line's indent is.
        let blank = mem::take(&mut self.held);
        let indent = blank.rsplit_once('\n').map_or("", |(_, indent)| indent);
        self.emit(Channel::Answer, if self.has_seen_tag { indent } else { &blank });
        self.state = State::Answer;
        Ok(0)
    }

    fn tag_in_answer(&mut self, rest: Rest) -> Result<Option<usize>, Undecided> {
        let special = || TAGS.iter().filter(|tags| !tags.is_ordinary);
        for tags in special() {
            let Some(after) = rest.after(tags.open)? else { continue };
            let is_used = match self.quoting.place() {
                Place::Block | Place::Inline => return Ok(None),
                Place::LineStart => true,
                Place::MidLine => self.has_seen_tag && !self.quoting.is_mid_sentence(),
            };
            if is_used && !describes_tag(after) {
                return Ok(Some(self.open(tags)));
            }
            self.is_mention_open = true;
        }
        if self.has_own_start {
            return Ok(None);
        }
        let bare_final = (self.head == BARE_ANALYSIS).then_some(BARE_FINAL);
        for close in special().map(|tags| tags.close).chain([HARMONY_NEXT]).chain(bare_final) {
            let Some(after) = rest.after(close)? else { continue };
            if !mem::take(&mut self.is_mention_open) && !self.is_mentioned(after) {
                self.pieces.push(Piece::Retraction);
                self.enter(State::Start);
                return Ok(Some(close.len()));
            }
        }
        Ok(None)
    }

    fn end_of_header(&mut self, rest: Rest) -> Result<Option<usize>, Undecided> {
        if rest.after(HARMONY_BODY)?.is_none() {
            return Ok(None);
        }
        let header = mem::take(&mut self.held);
        match channel_of(&header) {
            Channel::Call => {
                self.enter(State::Inside(Channel::Call, &[]));
                self.emit(Channel::Call, &(header + HARMONY_BODY));
            }
            channel => self.enter(State::Inside(channel, HARMONY_ENDS)),
        }
        Ok(Some(HARMONY_BODY.len()))
    }

    fn end_of_channel(
        &mut self,
        channel: Channel,
        ends: &[&str],
        rest: Rest,
    ) -> Result<Option<usize>, Undecided> {
        for end in ends {
            let Some(after) = rest.after(end)? else { continue };
            // Thinking often leaves a quote or a code block open, so only adjacent marks count.
            let is_mentioned = match (channel, self.quoting.previous) {
                (Channel::Reasoning, Some(mark @ ('`' | '"' | '\''))) => after.starts_with(mark),
                (Channel::Reasoning, _) => false,
                _ => self.is_mentioned(after),
            };
            if !is_mentioned {
                self.enter(State::Start);
                return Ok(Some(end.len()));
            }
        }
        Ok(None)
    }

    /// Whether a closing tag that comes next, with `after` after it, is only mentioned.
    fn is_mentioned(&self, after: &str) -> bool {
        match self.quoting.place() {
            Place::Block => true,
            // A quote that its line does not close was a stray mark.
            Place::Inline => !after.is_empty() && !after.starts_with('\n'),
            Place::LineStart | Place::MidLine => {
                describes_tag(after)
                    || (self.quoting.is_mid_sentence() && continues_sentence(after))
            }
        }
    }

    fn open(&mut self, tags: &'static Tags) -> usize {
        self.enter(State::Inside(Channel::Reasoning, std::slice::from_ref(&tags.close)));
        self.has_own_start = true;
        tags.open.len()
    }

    fn enter(&mut self, state: State) {
        self.state = state;
        self.quoting = Quoting::default();
        self.held.clear();
        self.has_seen_tag = true;
    }

    fn emit(&mut self, channel: Channel, text: &str) {
        text.chars().for_each(|c| self.quoting.push(c));
        match self.pieces.last_mut() {
            Some(Piece::Text(last, so_far)) if *last == channel => so_far.push_str(text),
            _ if text.is_empty() => {}
            _ => self.pieces.push(Piece::Text(channel, text.to_owned())),
        }
    }
}

fn channel_of(header: &str) -> Channel {
    if header.contains("to=") {
        Channel::Call
    } else if header.contains("analysis") {
        Channel::Reasoning
    } else if header.contains("commentary") {
        Channel::Commentary
    } else {
        Channel::Answer
    }
}
