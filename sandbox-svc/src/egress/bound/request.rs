//! Checks a request to a host that has secrets, and puts them in its headers.

use base64::prelude::{BASE64_STANDARD, Engine};
use berth_api::sandbox::v1::BoundSecret;
use berth_shared::egress::default_port;
use berth_shared::spec::hosts::host_and_port;
use http::header::{
    ACCEPT_ENCODING, AUTHORIZATION, CONNECTION, EXPECT, HOST, PROXY_AUTHORIZATION,
    SEC_WEBSOCKET_EXTENSIONS, TE, TRANSFER_ENCODING, UPGRADE,
};
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderValue, Method, Request, StatusCode, Version, header};

use super::redact::Echo;

const MAX_EXACT_ECHO_BYTES: usize = 1_024;
/// In one header.
const MAX_REPLACED: usize = 16;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum BadRequest {
    #[error("the request names another host than its connection, so it gets no secret")]
    OtherHost,
    #[error("a host that has secrets takes only requests for a path")]
    NoPath,
    #[error("a host that has secrets takes no transfer encoding but chunked")]
    Encoding,
}

impl BadRequest {
    pub fn status(&self) -> StatusCode {
        match self {
            Self::OtherHost => StatusCode::MISDIRECTED_REQUEST,
            Self::NoPath | Self::Encoding => StatusCode::BAD_REQUEST,
        }
    }
}

/// Makes the request one that the host can read in only one way, and whose reply the proxy can read.
/// Returns whether it opens a WebSocket.
pub fn prepare<B>(
    request: &mut Request<B>,
    host: &str,
    port: u16,
    tls: bool,
) -> Result<bool, BadRequest> {
    let is_connections = |named: &str| {
        let (named, named_port) = host_and_port(named)?;
        Some(named == host && named_port.unwrap_or(default_port(tls)) == port)
    };
    let uri = request.uri();
    let in_target = uri.authority().and_then(|it| it.as_str().rsplit('@').next());
    let in_headers = request.headers().get_all(HOST).iter().map(|it| it.to_str().unwrap_or(""));
    let names = Vec::from_iter(in_headers.chain(in_target));
    // One address may serve many sites, and the name chooses which gets the request.
    if names.iter().any(|name| is_connections(name) != Some(true)) {
        return Err(BadRequest::OtherHost);
    }
    let name = names.first().and_then(|name| HeaderValue::from_str(name).ok());
    let name = name.ok_or(BadRequest::OtherHost)?;
    if request.method() == Method::CONNECT || !uri.path().starts_with('/') {
        return Err(BadRequest::NoPath);
    }
    let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
    let target = PathAndQuery::try_from(format!("{}{query}", uri.path()));
    *request.uri_mut() = target.map_err(|_| BadRequest::NoPath)?.into();
    *request.version_mut() = Version::HTTP_11;

    let headers = request.headers_mut();
    headers.insert(HOST, name);
    // If the host framed the body differently, it could take the next request for a part of it.
    if headers.contains_key(TRANSFER_ENCODING) {
        if !is_only(headers, TRANSFER_ENCODING, "chunked") {
            return Err(BadRequest::Encoding);
        }
        headers.remove(header::CONTENT_LENGTH);
    }
    let is_websocket = is_only(headers, UPGRADE, "websocket");
    for name in [CONNECTION, EXPECT, PROXY_AUTHORIZATION, SEC_WEBSOCKET_EXTENSIONS, TE, UPGRADE] {
        headers.remove(name);
    }
    headers.remove("proxy-connection");
    headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    if is_websocket {
        headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
    }
    Ok(is_websocket)
}

/// Whether the header occurs once, with this value.
pub fn is_only(headers: &HeaderMap, name: header::HeaderName, value: &str) -> bool {
    let all = Vec::from_iter(headers.get_all(name));
    matches!(all[..], [only] if only.as_bytes().eq_ignore_ascii_case(value.as_bytes()))
}

pub struct Added {
    /// The secrets that the request now carries.
    pub names: Vec<String>,
    /// What to replace in the response. That covers every secret of the host, since it may have
    /// kept one from an earlier request.
    pub echoes: Vec<Echo>,
}

pub fn add_secrets(headers: &mut HeaderMap, secrets: &[BoundSecret]) -> Added {
    let secrets = secrets.iter().filter(|it| !it.value.is_empty() && !it.stand_in.is_empty());
    let mut added = Added { names: Vec::new(), echoes: Vec::new() };
    for secret in secrets.clone() {
        added.echoes.extend(Echo::forms(&secret.value, &secret.stand_in));
    }
    let mut substituted = Vec::from_iter(secrets.clone().filter(|secret| secret.substitute));
    // A client that has its own token, as Git LFS gets from a server, keeps it.
    let login = secrets.clone().find(|secret| !secret.login_user.is_empty());
    if let Some(login) = login
        && headers.get(AUTHORIZATION).is_none_or(|own| basic_credentials(own).is_some())
    {
        let credentials = format!("{}:{}", login.login_user, login.stand_in);
        if let Some(mut header) = basic(credentials.as_bytes()) {
            added.substitute_in_login(&mut header, &[login]);
            headers.insert(AUTHORIZATION, header);
        }
        substituted.retain(|secret| secret.name != login.name);
    }
    if let Some(header) = headers.get_mut(AUTHORIZATION) {
        added.substitute_in_login(header, &substituted);
    }
    for (_, header) in headers.iter_mut().filter(|(name, _)| *name != HOST) {
        let (after, names) = replace(header.as_bytes(), &substituted);
        added.set(header, HeaderValue::from_bytes(&after).ok(), names);
    }
    added
}

impl Added {
    /// Does nothing unless the header is for Basic authentication.
    fn substitute_in_login(&mut self, header: &mut HeaderValue, secrets: &[&BoundSecret]) {
        let Some(before) = basic_credentials(header) else { return };
        let (after, names) = replace(&before, secrets);
        // So an echo decodes to what the client sent. A longer one is still found by its value.
        if !names.is_empty() && after.len() <= MAX_EXACT_ECHO_BYTES {
            let [value, stand_in] = [&after, &before].map(|it| BASE64_STANDARD.encode(it));
            self.echoes.push(Echo { value, stand_in });
        }
        self.set(header, basic(&after), names);
    }

    fn set(&mut self, header: &mut HeaderValue, changed: Option<HeaderValue>, names: Vec<&String>) {
        let Some(changed) = changed else { return };
        for name in &names {
            if !self.names.contains(name) {
                self.names.push(name.to_string());
            }
        }
        if !names.is_empty() {
            *header = changed;
        }
    }
}

/// Replaces stand-ins, and returns the names of their secrets too.
fn replace<'a>(mut text: &[u8], secrets: &[&'a BoundSecret]) -> (Vec<u8>, Vec<&'a String>) {
    let (mut replaced, mut names) = (Vec::with_capacity(text.len()), Vec::new());
    while let Some((&first, rest)) = text.split_first() {
        let found = secrets.iter().find(|secret| text.starts_with(secret.stand_in.as_bytes()));
        match found {
            Some(secret) if names.len() < MAX_REPLACED => {
                replaced.extend(secret.value.as_bytes());
                names.push(&secret.name);
                text = &text[secret.stand_in.len()..];
            }
            _ => {
                replaced.push(first);
                text = rest;
            }
        }
    }
    (replaced, names)
}

fn basic_credentials(header: &HeaderValue) -> Option<Vec<u8>> {
    let (scheme, encoded) = header.to_str().ok()?.split_once(' ')?;
    if !scheme.eq_ignore_ascii_case("basic") {
        return None;
    }
    BASE64_STANDARD.decode(encoded.trim()).ok()
}

fn basic(credentials: &[u8]) -> Option<HeaderValue> {
    format!("Basic {}", BASE64_STANDARD.encode(credentials)).try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn get(target: &str, headers: &[(&str, &str)]) -> Request<()> {
        let request = headers.iter().fold(Request::get(target), |it, (n, v)| it.header(*n, *v));
        request.body(()).unwrap()
    }

    fn secret(substitute: bool, login_user: &str) -> BoundSecret {
        let (name, stand_in, value) = ("N".into(), "STAND-IN".into(), "the-value".into());
        BoundSecret { name, stand_in, value, substitute, login_user: login_user.into() }
    }

    fn sent(headers: &[(&str, &str)], secret: BoundSecret) -> (HeaderMap, Vec<String>) {
        let mut headers = get("/", headers).headers().clone();
        let names = add_secrets(&mut headers, &[secret]).names;
        (headers, names)
    }

    #[test]
    fn every_name_in_a_request_must_be_its_connections() {
        let check = |target, hosts: &[&str]| {
            let headers = Vec::from_iter(hosts.iter().map(|host| ("host", *host)));
            prepare(&mut get(target, &headers), "a.test", 443, true)
        };
        assert_eq!(check("/", &["A.test.:443"]), Ok(false));
        assert_eq!(check("https://a.test/", &[]), Ok(false));
        for (target, hosts) in [
            ("/", &["b.test"][..]),
            ("/", &["a.test:444"]),
            ("/", &["a.test", "b.test"]),
            ("/", &["a.test@b.test"]),
            ("/", &[]),
            ("https://b.test/", &["a.test"]),
        ] {
            assert_eq!(check(target, hosts), Err(BadRequest::OtherHost), "{target} {hosts:?}");
        }
    }

    #[test]
    fn only_a_websocket_may_upgrade_and_not_with_compression() {
        for (protocol, is_kept) in [("WebSocket", true), ("h2c", false)] {
            let extension = ("sec-websocket-extensions", "permessage-deflate");
            let mut request = get("/", &[("host", "a.test"), ("upgrade", protocol), extension]);
            assert_eq!(prepare(&mut request, "a.test", 80, false), Ok(is_kept));
            assert_eq!(request.headers().contains_key(UPGRADE), is_kept);
            assert!(!request.headers().contains_key(SEC_WEBSOCKET_EXTENSIONS));
        }
    }

    #[test]
    fn a_stand_in_is_replaced_in_any_header_and_inside_basic_authentication() {
        let login = basic(b"me:STAND-IN").unwrap();
        let headers =
            [("cookie", "a=STAND-IN; b=STAND-IN"), ("authorization", login.to_str().unwrap())];
        let (headers, names) = sent(&headers, secret(true, ""));
        assert_eq!(headers["cookie"], "a=the-value; b=the-value");
        assert_eq!(basic_credentials(&headers[AUTHORIZATION]).unwrap(), b"me:the-value");
        assert_eq!(names, ["N"]);
    }

    #[test]
    fn a_login_goes_only_in_the_authorization_header() {
        let (headers, names) =
            sent(&[("x-note", "STAND-IN"), ("authorization", "Basic YTpi")], secret(false, "git"));
        assert_eq!(headers.get_all(AUTHORIZATION).iter().count(), 1);
        assert_eq!(basic_credentials(&headers[AUTHORIZATION]).unwrap(), b"git:the-value");
        assert_eq!(
            (&headers["x-note"], names),
            (&"STAND-IN".try_into().unwrap(), vec!["N".into()])
        );
        let (headers, names) = sent(&[("authorization", "Bearer own")], secret(false, "git"));
        assert!(headers[AUTHORIZATION] == "Bearer own" && names.is_empty());
    }
}
