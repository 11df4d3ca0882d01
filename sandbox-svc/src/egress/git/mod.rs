//! Holds a git push that carries a secret to the broker's rules.
//!
//! The sandbox controls its git, so the rules are applied to what goes over the wire. A push there
//! does not say that it is forced. It is a fast-forward if the new commits lead to the old one, or
//! else if the host says that it would need to send nothing for the old one to a client that has
//! their parents.

mod commands;
mod pack;
mod report;
mod rules;

use std::collections::BTreeSet;

use berth_api::sandbox::v1::PushRules;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use http::header::{ACCEPT, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, TRANSFER_ENCODING};
use http::{HeaderValue, Method, Request, Response, request};
use http_body_util::{BodyDataStream, BodyExt, Limited};
use percent_encoding::percent_decode_str;

use self::commands::{Command, Commands};
use self::pack::Commits;
use self::rules::Refusal;
use super::gate::Host;
use super::message::{Body, Problem, Reply, full, streamed};

const RECEIVE_PACK: &str = "git-receive-pack";
/// For a push's commands and commits, which come before its files.
const MAX_READ_AHEAD: usize = 4 << 20;
const MAX_REPORT_BYTES: usize = 1 << 20;
const MAX_HAVES: usize = 256;

pub enum Verdict {
    Pass(Request<Body>, Commands),
    /// A reply in git's own terms, and the reason for the record.
    Refuse(Reply, String),
}

/// Errs towards yes, since servers differ in how they read a path.
pub fn is_push<B>(request: &Request<B>) -> bool {
    let names_it = |text: &[u8]| {
        let name = RECEIVE_PACK.as_bytes();
        text.windows(name.len()).any(|part| part.eq_ignore_ascii_case(name))
    };
    let path = Vec::from_iter(percent_decode_str(request.uri().path()));
    let mut types = request.headers().get_all(CONTENT_TYPE).iter();
    names_it(&path) || types.any(|kind| names_it(kind.as_bytes()))
}

pub async fn review(
    request: Request<Body>,
    rules: &PushRules,
    host: &Host<'_>,
) -> Result<Verdict, Problem> {
    let (head, body) = request.into_parts();
    let is_usual = head.method == Method::POST
        && head.uri.path().ends_with(&format!("/{RECEIVE_PACK}"))
        && head.uri.query().is_none()
        && !head.headers.contains_key(CONTENT_ENCODING);
    if !is_usual {
        return Err(Problem::forbidden("this push is not in git's usual form"));
    }
    let mut body = ReadAhead { read: Vec::new(), rest: body.into_data_stream() };
    let (commands, pack_start) = loop {
        match Commands::parse(&body.read).map_err(Problem::forbidden)? {
            Some(parsed) => break parsed,
            None if body.read_more().await? => {}
            None => return Err(Problem::forbidden("the push's commands are cut off or too long")),
        }
    };

    let mut refusals = Vec::from_iter(commands.list.iter().map(|it| rules::check(rules, it).err()));
    if commands.has_options && !rules::allows_options(rules) {
        refusals.fill(Some(Refusal::Options));
    }
    let is_checked = |command: &&Command| rules::must_fast_forward(rules, command);
    let first_checked = commands.list.iter().find(is_checked);
    if let Some(first) = first_checked
        && refusals.iter().all(Option::is_none)
    {
        let mut commits = Commits::new(first.new.len());
        while !commits.read(&body.read[pack_start..]) && body.read_more().await? {}
        for (command, refusal) in commands.list.iter().zip(&mut refusals) {
            if is_checked(&command) && !is_fast_forward(command, &commits, &head, host).await {
                *refusal = Some(Refusal::Force);
                break;
            }
        }
    }

    let ReadAhead { read, mut rest } = body;
    let mut refused = commands.list.iter().zip(&refusals);
    if let Some(reason) = refused.find_map(|(it, why)| Some(format!("{}: {}", it.name, (*why)?))) {
        // Git reads no reply until it has sent everything.
        while let Ok(Some(_)) = rest.try_next().await {}
        let mut reply = Response::new(full(report::refusing(&commands, &refusals)));
        let kind = HeaderValue::from_static("application/x-git-receive-pack-result");
        reply.headers_mut().insert(CONTENT_TYPE, kind);
        return Ok(Verdict::Refuse(reply, reason));
    }
    let whole = stream::iter([Ok(Bytes::from(read))]).chain(rest);
    Ok(Verdict::Pass(Request::from_parts(head, streamed(whole)), commands))
}

impl Commands {
    /// Returns the response, and the branches that it says were created. Only the host's word
    /// counts, or a client could claim any branch by pretending to create it.
    pub async fn settle(
        &self,
        response: Response<Body>,
    ) -> Result<(Response<Body>, Vec<String>), Problem> {
        if !response.status().is_success() || !self.list.iter().any(Command::creates_branch) {
            return Ok((response, Vec::new()));
        }
        let (head, body) = response.into_parts();
        let body = Limited::new(body, MAX_REPORT_BYTES).collect().await.map_err(|error| {
            Problem::bad_gateway(format!(
                "the push may have worked, but its report failed: {error}"
            ))
        })?;
        let body = body.to_bytes();
        let created = report::created_branches(self, &body);
        Ok((Response::from_parts(head, full(body)), created))
    }
}

struct ReadAhead {
    read: Vec<u8>,
    rest: BodyDataStream<Body>,
}

impl ReadAhead {
    /// Doubles what has been read, so that parsing it again each time stays linear. Returns whether
    /// there was more.
    async fn read_more(&mut self) -> Result<bool, Problem> {
        let before = self.read.len();
        while self.read.len() <= 2 * before && self.read.len() < MAX_READ_AHEAD {
            let chunk = self.rest.try_next().await;
            let Some(chunk) = chunk.map_err(|_| Problem::forbidden("the push is cut off"))? else {
                break;
            };
            self.read.extend(chunk);
        }
        Ok(self.read.len() > before)
    }
}

async fn is_fast_forward(
    Command { old, new, .. }: &Command,
    commits: &Commits,
    push: &request::Parts,
    host: &Host<'_>,
) -> bool {
    let ancestry = commits.ancestry(new);
    if ancestry.contains(old.as_str()) {
        return true;
    }
    let known_to_host = ancestry.into_iter().filter(|id| !commits.contains(id));
    let Some(fetch) = fetch_request(push, old, known_to_host.take(MAX_HAVES).collect()) else {
        return false;
    };
    let Ok(mut server) = host.connect().await else { return false };
    let Ok(response) = server.send(fetch).await else { return false };
    let mut answer = Vec::new();
    let mut chunks = response.into_body().into_data_stream();
    while let Ok(Some(chunk)) = chunks.try_next().await {
        answer.extend(chunk);
        match report::fetched_objects(&answer) {
            Some(count) => return count == 0,
            None if answer.len() > MAX_REPORT_BYTES => break,
            None => {}
        }
    }
    false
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
