//! Holds a git push that carries a secret to the broker's rules.
//!
//! The sandbox controls its git, so the rules are applied to what goes over the wire.

mod commands;
mod history;
mod pack;
mod report;
mod rules;

use std::time::Duration;

use berth_api::sandbox::v1::PushRules;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use http::{HeaderValue, Method, Request, Response, StatusCode};
use http_body_util::{BodyDataStream, BodyExt, Limited};
use percent_encoding::percent_decode_str;
use tokio::time::timeout;

use self::commands::{Command, Commands};
use self::history::History;
use self::pack::Commits;
use self::rules::Refusal;
use super::gate::Host;
use super::message::{Body, Problem, Reply, full, streamed};

const RECEIVE_PACK: &str = "git-receive-pack";
/// For a push's commands and commits, which come before its files.
const MAX_READ_AHEAD: usize = 4 << 20;
const MAX_REPORT_BYTES: usize = 1 << 20;
/// How many of a sandbox's pushes are checked or sent at once. The rest wait.
pub const MAX_PUSHES: usize = 4;
const REVIEW_TIMEOUT: Duration = Duration::from_secs(300);

pub enum Verdict {
    Pass(Request<Body>, Commands),
    /// A reply in git's own terms, and the reason for the record.
    Refuse {
        reply: Reply,
        reason: String,
        has_asked_host: bool,
    },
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
    let late = Problem::new(StatusCode::REQUEST_TIMEOUT, "the push could not be checked in time");
    timeout(REVIEW_TIMEOUT, check(request, rules, host)).await.unwrap_or(Err(late))
}

async fn check(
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
    let permit = host.gate.pushes.clone().acquire_owned().await;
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
    let mut has_asked_host = false;
    let first_checked = commands.list.iter().find(is_checked);
    if let Some(first) = first_checked
        && refusals.iter().all(Option::is_none)
    {
        let mut commits = Commits::new(first.new.len());
        while !commits.read(&body.read[pack_start..]) && body.read_more().await? {}
        let mut history = History::new(commits, &head, host);
        let checked = commands.list.iter().zip(&mut refusals).filter(|(it, _)| is_checked(it));
        for (command, refusal) in Vec::from_iter(checked) {
            *refusal = history.check(command).await.err();
            if refusal.is_some() {
                break;
            }
        }
        has_asked_host = history.has_asked_host;
    }

    let ReadAhead { read, mut rest } = body;
    let mut refused = commands.list.iter().zip(&refusals);
    if let Some(reason) = refused.find_map(|(it, why)| Some(format!("{}: {}", it.name, (*why)?))) {
        // Git reads no reply until it has sent everything.
        while let Ok(Some(_)) = rest.try_next().await {}
        let mut reply = Response::new(full(report::refusing(&commands, &refusals)));
        let kind = HeaderValue::from_static("application/x-git-receive-pack-result");
        reply.headers_mut().insert(CONTENT_TYPE, kind);
        return Ok(Verdict::Refuse { reply, reason, has_asked_host });
    }
    let whole = stream::iter([Ok(Bytes::from(read))]).chain(rest);
    let whole = whole.inspect(move |_| {
        let _held = &permit;
    });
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
