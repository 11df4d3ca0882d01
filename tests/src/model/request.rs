//! A request as a script sees it, whichever protocol carried it.

use axum::http::HeaderMap;
use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Anthropic,
    Responses,
    Chat,
}

impl Protocol {
    pub const ALL: [Self; 3] = [Self::Anthropic, Self::Responses, Self::Chat];

    /// A value for `--model` that reaches the scripted server by this protocol.
    pub fn model(self) -> &'static str {
        match self {
            Self::Anthropic => "anthropic/scripted",
            Self::Responses => "openai/scripted",
            Self::Chat => "openai-chat/scripted",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Request {
    pub protocol: Protocol,
    pub system: String,
    /// The names of the tools.
    pub tools: Vec<String>,
    /// The conversation, without notices of the date or the description of the sandbox.
    pub messages: Vec<Message>,
    /// That description. It follows the first result, where a script would take it for a new task.
    pub sandbox: String,
    /// How many times this exact body has been received, counting from 1.
    pub attempt: usize,
    pub json: Value,
    pub headers: HeaderMap,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Message {
    /// One text on the user's side: a client's message, or a notice from Berth.
    User(String),
    /// An image in base64, from the user or from the result before it.
    Image(String),
    /// A PDF in base64.
    Document {
        name: String,
        base64: String,
    },
    Assistant {
        reasoning: String,
        text: String,
        calls: Vec<Call>,
    },
    Result(ToolResult),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    pub id: String,
    pub name: String,
    pub arguments: Value,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ToolResult {
    pub call_id: String,
    pub text: String,
    /// Only Anthropic's protocol carries this.
    pub is_error: bool,
}

impl Request {
    /// How many replies the conversation already has.
    pub fn step(&self) -> usize {
        self.messages.iter().filter(|message| message.is_reply()).count()
    }

    /// The messages since the model's last reply.
    pub fn new_messages(&self) -> &[Message] {
        self.messages.rsplit(Message::is_reply).next().unwrap_or_default()
    }

    pub fn user_texts(&self) -> Vec<&str> {
        let texts = self.messages.iter().filter_map(|message| match message {
            Message::User(text) => Some(text.as_str()),
            _ => None,
        });
        texts.collect()
    }

    pub fn last_user_text(&self) -> &str {
        self.user_texts().pop().unwrap_or_default()
    }

    /// All the results in the conversation.
    pub fn results(&self) -> Vec<&ToolResult> {
        self.messages.iter().filter_map(Message::as_result).collect()
    }

    /// The results of the calls in the model's last reply.
    pub fn new_results(&self) -> Vec<&ToolResult> {
        self.new_messages().iter().filter_map(Message::as_result).collect()
    }

    /// The text of the last result, if the model's last reply made calls.
    pub fn last_result(&self) -> Option<&str> {
        self.new_results().pop().map(|result| result.text.as_str())
    }
}

impl Message {
    fn is_reply(&self) -> bool {
        matches!(self, Self::Assistant { .. })
    }

    fn as_result(&self) -> Option<&ToolResult> {
        match self {
            Self::Result(result) => Some(result),
            _ => None,
        }
    }
}
