//! Fuzzes what the proxy reads for a host that has secrets, and the guest's DNS answers.
//!
//! The input is read as a request's target and headers, as a response's body, as WebSocket frames
//! and as a DNS query. It checks that:
//!
//! - A request that gets a secret names its connection's host and no other.
//! - The value is in no redacted body or frame, and a body is the same however it is split.
//! - A DNS answer starts with its question, and no name can break out of a `CONNECT` line.

#![no_main]

extern crate berth_fuzz as berth_api;
extern crate berth_fuzz as berth_shared;

#[path = "../../../sandbox-svc/src/egress/bound"]
#[allow(dead_code, reason = "the relay's own functions are not fuzzed")]
mod bound {
    pub mod redact;
    pub mod request;
    pub mod websocket;
}
#[path = "../../../sandbox-svc/guest/src/proxy/dns.rs"]
mod dns;

use std::net::Ipv4Addr;
use std::pin::pin;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Waker};

use berth_api::sandbox::v1::BoundSecret;
use http::{HeaderName, Request};
use libfuzzer_sys::fuzz_target;
use url::Url;

use self::bound::redact::{Echo, Redacting, Redactor};
use self::bound::{request, websocket};

/// It overlaps with itself, and shares no letter with its stand-in.
const VALUE: &str = "abab/abab";
const STAND_IN: &str = "STND";

static REDACTOR: LazyLock<Arc<Redactor>> =
    LazyLock::new(|| Arc::new(Redactor::new(Echo::forms(VALUE, STAND_IN).collect()).unwrap()));

fuzz_target!(|input: &[u8]| {
    check_request(input);
    check_body(input);
    check_frames(input);
    if let Some(query) = dns::Query::parse(input) {
        assert!(!query.name.contains([' ', ':', '\r', '\n']));
        let (refusal, answer) = (query.answer(None), query.answer(Some(Ipv4Addr::LOCALHOST)));
        assert!(
            input[12..].starts_with(&refusal[12..]) && answer[12..].starts_with(&refusal[12..])
        );
    }
});

fn has_value(bytes: &[u8]) -> bool {
    bytes.windows(VALUE.len()).any(|part| part == VALUE.as_bytes())
}

fn check_request(input: &[u8]) -> Option<()> {
    let mut lines = str::from_utf8(input).ok()?.split('\n');
    let mut request = Request::get(lines.next()?).body(()).ok()?;
    for (name, value) in lines.filter_map(|line| line.split_once(": ")) {
        request.headers_mut().append(name.parse::<HeaderName>().ok()?, value.parse().ok()?);
    }
    request::prepare(&mut request, "a.test", 443, true).ok()?;
    let (stand_in, value) = (STAND_IN.into(), VALUE.into());
    let secret = BoundSecret { stand_in, value, substitute: true, ..Default::default() };
    let added = request::add_secrets(request.headers_mut(), &[secret]);

    let headers = request.headers();
    let [host] = Vec::from_iter(headers.get_all("host"))[..] else { panic!("{headers:?}") };
    let url = Url::parse(&format!("https://{}{}", host.to_str().unwrap(), request.uri())).unwrap();
    let named = (url.host_str().unwrap().trim_end_matches('.'), url.port(), url.username());
    assert_eq!(named, ("a.test", None, ""));
    assert!(!(headers.contains_key("content-length") && headers.contains_key("transfer-encoding")));
    // A client that wrote the value itself may get its own text back.
    if has_value(input) {
        return None;
    }
    let redactor = Redactor::new(added.echoes).unwrap();
    assert!(headers.values().all(|value| !has_value(&redactor.whole(value.as_bytes()))));
    Some(())
}

fn check_body(input: &[u8]) {
    let size = input.first().map_or(1, |first| usize::from(first % 16) + 1);
    let mut stream = Redacting::new(REDACTOR.clone());
    let mut output = Vec::from_iter(input.chunks(size).flat_map(|chunk| {
        let pushed = stream.push(chunk);
        if chunk[0] % 2 == 0 { pushed } else { [pushed, stream.flush()].concat() }
    }));
    output.extend(stream.finish());
    assert!(output == REDACTOR.whole(input) && !has_value(&output));
}

fn check_frames(input: &[u8]) {
    let mut output = Vec::new();
    {
        let relay = pin!(websocket::redact_frames(input, &mut output, REDACTOR.clone()));
        assert!(relay.poll(&mut Context::from_waker(Waker::noop())).is_ready());
    }
    let (mut rest, mut message) = (&output[..], Vec::new());
    while let [first, length, after @ ..] = rest {
        let (digits, after) = after.split_at([0, 2, 8][usize::from(length.saturating_sub(125))]);
        let long = digits.iter().fold(0, |sum, digit| sum << 8 | usize::from(*digit));
        let payload;
        (payload, rest) =
            after.split_at(if digits.is_empty() { usize::from(*length) } else { long });
        let is_control = first & 0x08 != 0;
        if !is_control {
            message.extend(payload);
        }
        assert!(!has_value(payload) && !has_value(&message));
        if !is_control && first & 0x80 != 0 {
            message.clear();
        }
    }
}
