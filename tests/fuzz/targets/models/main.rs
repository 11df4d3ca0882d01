//! Fuzzes the decoding of a model server's response. The first byte chooses a protocol, an HTTP
//! error or a model's own text, and the second the size of the chunks in which the rest arrives. It
//! checks that:
//!
//! - The chunk size does not affect the result.
//! - The text that was shown live is no longer than the reply's, and is all of it if it has no markup.
//! - The arguments of a call that was printed as text are exactly those in the text.
//! - A reply can be sent back, in every protocol, in a form that a server would take.
//! - A rejection names only parts that the request has.
//! - A failure is short, and never holds the key.

#![no_main]

extern crate berth_fuzz as berth_api;
extern crate berth_fuzz as reqwest;

mod mutate;
mod printed;
mod resend;

#[allow(dead_code)]
#[path = "../../../../orchestrator/provider/src"]
mod provider {
    pub mod anthropic;
    pub mod built_in;
    pub mod chat;
    pub mod cloud;
    pub mod config;
    pub mod conversation;
    pub mod draft;
    pub mod endpoint;
    pub mod error;
    pub mod markup;
    pub mod media;
    pub mod prompted_tools;
    pub mod protocol;
    pub mod reasoning;
    pub mod rejection;
    pub mod responses;
    pub mod settings;
    pub mod sse;
    pub mod usage;
    pub mod wait;
    pub mod wording;
}

/// Replaces the clouds' chains, which need their vendors' crates.
mod credentials {
    pub struct Chain;

    impl Chain {
        pub fn new(_: crate::cloud::Identity, _: crate::config::Variables) -> Self {
            Self
        }

        pub fn name(&self) -> &'static str {
            "a chain"
        }

        pub fn secrets(&self) -> Vec<String> {
            Vec::new()
        }
    }
}

mod pdf {
    pub const MEDIA_TYPE: &str = "application/pdf";
}

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, SystemTime};

use berth_api::v1::content_block::Block;
use berth_api::v1::{
    ContentBlock, ContextOpened, Message, ModelFailure, ModelSettings, ModelStop, RequestRejection,
    Usage,
};
use http::{HeaderMap, HeaderName};
use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};
use provider::*;

use crate::draft::Draft;
use crate::error::{ApiError, CallError};
use crate::protocol::Protocol;

// These four repeat the provider's `lib.rs`, which cannot be compiled without HTTP.

#[derive(Clone)]
struct Request {
    settings: ModelSettings,
    context: Arc<ContextOpened>,
    context_sequence: i64,
    messages: Vec<Arc<Message>>,
    images: HashMap<String, bytes::Bytes>,
    cache_key: String,
}

enum Delta<'a> {
    Text(&'a str),
    Reasoning(&'a str),
    Commentary(&'a str),
    Retraction,
}

#[derive(Debug, PartialEq)]
struct Reply {
    content: Vec<ContentBlock>,
    stop: ModelStop,
    usage: Usage,
}

#[derive(Debug, PartialEq)]
struct Failure {
    kind: ModelFailure,
    message: String,
    retry_after: Option<Duration>,
    is_rate_limit: bool,
    is_unsent: bool,
    rejection: Option<Box<RequestRejection>>,
    usage: Usage,
}

const PROTOCOLS: [Protocol; 3] = [Protocol::Anthropic, Protocol::Responses, Protocol::Chat];
const KEY: &str = "sk-fuzz-key";

#[derive(Debug, Default, PartialEq)]
struct Live {
    text: String,
    reasoning: String,
    commentary: String,
}

fuzz_target!(|input: &[u8]| {
    let [choice, size, body @ ..] = input else { return };
    if *choice == b'T' {
        return printed::check(&String::from_utf8_lossy(body), usize::from(*size % 16) + 1);
    }
    let Some(&protocol) = PROTOCOLS.get(usize::from(choice % 4)) else {
        let error = http_error(&String::from_utf8_lossy(body));
        resend::check_rejection(&error);
        explain(error.into(), Usage::default());
        return;
    };
    let whole = decode(protocol, body, usize::MAX);
    assert_eq!(whole, decode(protocol, body, usize::from(*size) + 1));
    let (Ok(reply), live) = whole else { return };

    let usage = &reply.usage;
    let cached = usage.cache_read_tokens.min(usage.cache_write_tokens);
    assert!(usage.input_tokens.min(usage.output_tokens).min(cached) >= 0, "{usage:?}");
    assert!((0..=usage.output_tokens).contains(&usage.reasoning_tokens), "{usage:?}");
    // In Responses an item's final form overrides its deltas.
    if protocol != Protocol::Responses {
        let lengths = reply.content.iter().map(|part| match &part.block {
            Some(Block::Text(text)) => text.len(),
            _ => 0,
        });
        assert!(lengths.sum::<usize>() >= live.text.len() + live.commentary.len());
    }
    resend::check(reply);
});

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    match mutate::events(&data[..size], seed) {
        Some(changed) if changed.len() <= max_size => {
            data[..changed.len()].copy_from_slice(&changed);
            changed.len()
        }
        _ => fuzzer_mutate(data, size, max_size),
    }
});

fn decode(protocol: Protocol, body: &[u8], size: usize) -> (Result<Reply, Failure>, Live) {
    let mut live = Live::default();
    let mut on_delta = |delta: Delta| match delta {
        Delta::Text(text) => live.text.push_str(text),
        Delta::Reasoning(text) => live.reasoning.push_str(text),
        Delta::Commentary(text) => live.commentary.push_str(text),
        Delta::Retraction => live.reasoning.push_str(&std::mem::take(&mut live.text)),
    };
    let mut draft = Draft::new(&mut on_delta);
    let reply = stream(protocol, body.chunks(size), &mut draft);
    (reply.map_err(|error| explain(error, draft.usage)), live)
}

/// As `Providers::stream` reads a response.
fn stream<'a>(
    protocol: Protocol,
    chunks: impl Iterator<Item = &'a [u8]>,
    draft: &mut Draft,
) -> Result<Reply, CallError> {
    let mut events = sse::Events::new();
    for chunk in chunks {
        events.push(chunk);
        while let Some(data) = events.next()? {
            protocol.decode(&data, draft)?;
            if draft.ended {
                return draft.finish(protocol);
            }
        }
    }
    draft.finish(protocol)
}

/// From a status, headers, an empty line and a body.
fn http_error(response: &str) -> ApiError {
    let (head, body) = response.split_once("\n\n").unwrap_or(("", response));
    let status = head.lines().next().and_then(|line| line.parse().ok()).unwrap_or(200);
    let headers = HeaderMap::from_iter(head.lines().filter_map(|line| {
        let (name, value) = line.split_once(": ")?;
        Some((name.parse::<HeaderName>().ok()?, value.parse().ok()?))
    }));
    ApiError::from_response(status, &headers, body, SystemTime::UNIX_EPOCH)
}

fn explain(error: CallError, usage: Usage) -> Failure {
    static ENDPOINTS: LazyLock<BTreeMap<String, endpoint::Endpoint>> = LazyLock::new(|| {
        let variables = |name: &str| (name == "OPENAI_API_KEY").then(|| KEY.to_owned());
        endpoint::all(BTreeMap::new(), &variables).unwrap()
    });
    let failure = error.explain("openai/model", &ENDPOINTS["openai"], usage);
    let message = &failure.message;
    assert!(!message.contains(KEY), "{message:?}");
    assert!(!message.contains(char::is_control), "{message:?}");
    assert!(message.chars().count() < 1_500, "{message:?}");
    assert!(failure.retry_after <= Some(wait::MAX_WAIT));
    failure
}
