//! Builds the replies that a script returns. Constructors start a reply, and `and_` methods append
//! to it in order.

use serde_json::{Value, json};

use super::Barrier;

#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Reply {
    pub(super) parts: Vec<Part>,
    pub(super) stop: Stop,
    pub(super) usage: Option<Usage>,
    pub(super) hold: Option<Barrier>,
    pub(super) refusal: Option<Refusal>,
    pub(super) headers: Vec<(&'static str, String)>,
    pub(super) byte_by_byte: bool,
    pub(super) earlier_attempts: Vec<Reply>,
}

#[derive(Clone, Debug)]
pub(super) enum Part {
    Block(Block),
    Interlude(Interlude),
}

#[derive(Clone, Debug)]
pub(super) enum Block {
    Text(String),
    Reasoning(String),
    Call { id: Option<String>, name: String, arguments: String },
}

/// Something other than content that happens in a stream.
#[derive(Clone, Debug)]
pub(super) enum Interlude {
    Hold(Barrier),
    Overload,
    Disconnect,
    Raw(String),
}

/// An answer with a status other than 200.
#[derive(Clone, Debug)]
pub(super) enum Refusal {
    Status(u16, String),
    Overflow,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stop {
    #[default]
    Finished,
    MaxTokens,
    Refusal,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Usage {
    /// Without the cached tokens.
    pub input: usize,
    pub output: usize,
    pub cached: usize,
}

impl Reply {
    /// A reply with no content.
    pub fn empty() -> Self {
        Self::default()
    }

    pub fn text(text: impl Into<String>) -> Self {
        Self::empty().and_text(text)
    }

    /// Reasoning, signed together with all that came before it.
    pub fn reasoning(text: impl Into<String>) -> Self {
        Self::empty().and_block(Block::Reasoning(text.into()))
    }

    pub fn call(name: &str, arguments: Value) -> Self {
        Self::empty().and_call(name, arguments)
    }

    pub fn bash(command: impl AsRef<str>) -> Self {
        Self::empty().and_bash(command)
    }

    pub fn python(code: impl AsRef<str>) -> Self {
        Self::empty().and_python(code)
    }

    /// An HTTP error in the protocol's own envelope.
    pub fn error(status: u16, message: impl Into<String>) -> Self {
        Self { refusal: Some(Refusal::Status(status, message.into())), ..Self::default() }
    }

    /// The protocol's way to say that the request does not fit.
    pub fn overflow() -> Self {
        Self { refusal: Some(Refusal::Overflow), ..Self::default() }
    }

    /// Sends the headers, and then nothing more.
    pub fn silence() -> Self {
        Self::empty().and_hold(&Barrier::new())
    }

    /// Consecutive texts form one block, even with holds between them.
    pub fn and_text(self, text: impl Into<String>) -> Self {
        self.and_block(Block::Text(text.into()))
    }

    pub fn and_call(self, name: &str, arguments: Value) -> Self {
        self.and_raw_call(name, &arguments.to_string())
    }

    /// A call whose arguments need not be JSON.
    pub fn and_raw_call(self, name: &str, arguments: &str) -> Self {
        self.and_block(Block::Call { id: None, name: name.into(), arguments: arguments.into() })
    }

    pub fn and_bash(self, command: impl AsRef<str>) -> Self {
        self.and_call("bash", json!({ "command": command.as_ref() }))
    }

    pub fn and_python(self, code: impl AsRef<str>) -> Self {
        self.and_call("python", json!({ "code": code.as_ref() }))
    }

    /// Sends what comes before this, then waits.
    pub fn and_hold(self, barrier: &Barrier) -> Self {
        self.and_interlude(Interlude::Hold(barrier.clone()))
    }

    /// Ends the stream with an overload error, inside the 200.
    pub fn and_overload(self) -> Self {
        self.and_interlude(Interlude::Overload)
    }

    /// Breaks the connection.
    pub fn and_disconnect(self) -> Self {
        self.and_interlude(Interlude::Disconnect)
    }

    /// Sends one event as it is given, for a particular server's quirks.
    pub fn and_event(self, data: Value) -> Self {
        self.and_interlude(Interlude::Raw(format!("data: {data}\n\n")))
    }

    /// Waits before sending even the headers.
    pub fn held(self, barrier: &Barrier) -> Self {
        Self { hold: Some(barrier.clone()), ..self }
    }

    /// Gives these replies first, one to each attempt at the same request.
    pub fn after(self, attempts: impl IntoIterator<Item = Reply>) -> Self {
        Self { earlier_attempts: Vec::from_iter(attempts), ..self }
    }

    pub fn stop(self, stop: Stop) -> Self {
        Self { stop, ..self }
    }

    /// Reports these counts, not estimates.
    pub fn usage(self, input: usize, output: usize, cached: usize) -> Self {
        Self { usage: Some(Usage { input, output, cached }), ..self }
    }

    /// Sets the id of the last call.
    pub fn call_id(mut self, call_id: &str) -> Self {
        let Some(Part::Block(Block::Call { id, .. })) = self.parts.last_mut() else {
            panic!("call_id must follow a call");
        };
        *id = Some(call_id.to_owned());
        self
    }

    pub fn header(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.headers.push((name, value.into()));
        self
    }

    /// Sends each byte of the body in a chunk of its own.
    pub fn byte_by_byte(self) -> Self {
        Self { byte_by_byte: true, ..self }
    }

    pub(super) fn has_calls(&self) -> bool {
        self.parts.iter().any(|part| matches!(part, Part::Block(Block::Call { .. })))
    }

    fn and_block(mut self, block: Block) -> Self {
        self.parts.push(Part::Block(block));
        self
    }

    fn and_interlude(mut self, interlude: Interlude) -> Self {
        self.parts.push(Part::Interlude(interlude));
        self
    }
}
