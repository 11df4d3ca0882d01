//! How an MCP server or the connection to it can fail. The messages are written for the model, and
//! complete a sentence about the server.

use std::time::Duration;

use berth_machine::SandboxFault;
use berth_machine::tools::ArgumentError;
use berth_shared::egress::Refusal;

use super::call::MAX_QUESTIONS;
use super::flight::MAX_HOLD;
use super::handshake::Handshake;
use super::link::MAX_MESSAGES;
use super::listing::{MAX_BYTES, MAX_PAGES, MAX_TOOLS};
use super::prompt::PromptError;
use super::round;
use super::stdio::{MAX_BYTES_WITHOUT_RESPONSE, MAX_LINE_BYTES};
use crate::fleet::CallError;
use crate::secrets::MissingSecret;

/// Why a server cannot be used. A sandbox's fault is reported separately, since the machine may
/// recover from it and try again.
pub enum Unavailable {
    Server(ServerError),
    Sandbox(SandboxFault),
}

#[derive(Debug, thiserror::Error)]
pub enum ServerError {
    #[error("it has nowhere to run")]
    NoTransport,
    #[error(transparent)]
    MissingToken(#[from] MissingSecret),
    #[error(transparent)]
    InvalidUrl(#[from] url::ParseError),
    #[error(transparent)]
    Forbidden(#[from] Refusal),
    /// The sandbox service refused to start the server's process.
    #[error(transparent)]
    NotStarted(CallError),
    #[error(transparent)]
    InvalidArguments(ArgumentError),
    /// With the explanation of the transport or of the MCP client, which is bounded in length.
    #[error("{0}")]
    Connection(String),
    /// The handshake failed, and another may work on a new connection.
    #[error("{cause}")]
    TryAnother { cause: Box<Self>, next: Handshake },
    #[error("it did not answer within {}", humantime::format_duration(*.0))]
    Timeout(Duration),
    #[error("it has over {MAX_TOOLS} tools")]
    TooManyTools,
    #[error("its tools take over {} MiB to describe", MAX_BYTES >> 20)]
    ToolsTooLarge,
    #[error("its list of tools has over {MAX_PAGES} pages")]
    TooManyPages,
    #[error("its answer has no list of tools")]
    NoToolList,
    #[error("its request for input is invalid: {0}")]
    InvalidPrompt(#[from] PromptError),
    #[error("it needs the client to serve {0}, which Berth does not")]
    UnsupportedInput(String),
    #[error("it needs input, but did not say what")]
    EmptyRound,
    #[error("its request for input is over {} KiB", round::MAX_BYTES >> 10)]
    RoundTooLarge,
    #[error("it asked over {MAX_QUESTIONS} questions in one call")]
    TooManyQuestions,
    #[error("nobody answered its question within {}", humantime::format_duration(MAX_HOLD))]
    NoAnswer,
}

/// Why a transport closed.
#[derive(Debug, thiserror::Error)]
pub enum Disconnect {
    /// `stderr` is the end of what it printed, starting with a line break, or empty.
    #[error("it exited with code {code}{stderr}")]
    Exited { code: i32, stderr: String },
    #[error("contact with its sandbox was lost")]
    StreamEnded,
    #[error("contact with its sandbox was lost: {}", .0.message())]
    StreamFailed(tonic::Status),
    #[error("it flooded its output; a message may have {} MiB", MAX_LINE_BYTES >> 20)]
    LineTooLong,
    #[error("it flooded its output with over {} MiB and no answer", MAX_BYTES_WITHOUT_RESPONSE >> 20)]
    TooMuchOutput,
    #[error("it flooded its connection with over {MAX_MESSAGES} messages")]
    TooManyMessages,
}

impl Disconnect {
    /// Whether the server's process has exited or cannot be reached, so killing it is pointless.
    pub fn is_process_gone(&self) -> bool {
        matches!(self, Self::Exited { .. } | Self::StreamEnded | Self::StreamFailed(_))
    }
}

impl From<ServerError> for Unavailable {
    fn from(error: ServerError) -> Self {
        Self::Server(error)
    }
}
