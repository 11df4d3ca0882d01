//! Decides whether an update of a branch keeps its history.
//!
//! On the wire a push does not say that it is forced. It is a fast-forward if its commits lead to
//! the old one. Otherwise the host is asked for the old one, as by a client that has their parents:
//! if it has nothing to send, the old one is behind those.

use std::collections::BTreeSet;

use futures::TryStreamExt;
use http::header::{ACCEPT, CONTENT_LENGTH, CONTENT_TYPE, TRANSFER_ENCODING};
use http::{HeaderValue, Request, request};
use http_body_util::BodyExt;

use super::commands::Command;
use super::pack::Commits;
use super::rules::Refusal;
use super::{MAX_REPORT_BYTES, RECEIVE_PACK, report};
use crate::egress::gate::Host;
use crate::egress::message::{Body, full};

const MAX_HAVES: usize = 256;
/// For all commands of one push together.
const MAX_STEPS: usize = 200_000;

pub struct History<'a> {
    commits: Commits,
    push: &'a request::Parts,
    host: &'a Host<'a>,
    steps_left: usize,
    pub has_asked_host: bool,
}

impl<'a> History<'a> {
    pub fn new(commits: Commits, push: &'a request::Parts, host: &'a Host<'a>) -> Self {
        Self { commits, push, host, steps_left: MAX_STEPS, has_asked_host: false }
    }

    pub async fn check(&mut self, Command { old, new, .. }: &Command) -> Result<(), Refusal> {
        let ancestry = self.commits.ancestry(new, &mut self.steps_left);
        if ancestry.contains(old.as_str()) {
            return Ok(());
        }
        let at_host = ancestry.into_iter().filter(|id| !self.commits.contains(id));
        let fetch = fetch_request(self.push, old, at_host.take(MAX_HAVES).collect());
        self.has_asked_host = true;
        match self.count_objects(fetch.ok_or(Refusal::Unchecked)?).await {
            Some(0) => Ok(()),
            Some(_) => Err(Refusal::Force),
            None => Err(Refusal::Unchecked),
        }
    }

    /// Reads no more of the answer than the start of its pack.
    async fn count_objects(&self, fetch: Request<Body>) -> Option<u32> {
        let response = self.host.connect().await.ok()?.send(fetch).await.ok()?;
        if !response.status().is_success() {
            return None;
        }
        let mut answer = Vec::new();
        let mut chunks = response.into_body().into_data_stream();
        while answer.len() < MAX_REPORT_BYTES {
            answer.extend(chunks.try_next().await.ok()??);
            if let Some(count) = report::fetched_objects(&answer) {
                return Some(count);
            }
        }
        None
    }
}

/// Asks for the commit `want`, as a client that has `haves`, with the push's credentials.
fn fetch_request(
    push: &request::Parts,
    want: &str,
    haves: BTreeSet<&str>,
) -> Option<Request<Body>> {
    let path = format!("{}git-upload-pack", push.uri.path().strip_suffix(RECEIVE_PACK)?);
    let mut request = Request::post(path).body(full(report::fetch(want, haves))).ok()?;
    let headers = request.headers_mut();
    headers.clone_from(&push.headers);
    for name in [CONTENT_LENGTH.as_str(), TRANSFER_ENCODING.as_str(), "git-protocol"] {
        headers.remove(name);
    }
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/x-git-upload-pack-request"));
    headers.insert(ACCEPT, HeaderValue::from_static("application/x-git-upload-pack-result"));
    Some(request)
}
