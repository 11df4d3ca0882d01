//! One segment of a call: from its start, or from a person's answer, to its result or its next question.
//!
//! A request is never repeated here, unless the server has answered it by asking for just that.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use berth_api::v1::InputRequested;
use berth_machine::driver::Attempt;
use berth_machine::features::mcp::{McpCall, Operation};
use berth_machine::tools::parse_arguments;
use berth_machine::{CallEnd, Exchange, SandboxFault, ToolOutput};
use rmcp::ServiceError;
use rmcp::model::{
    CallToolRequest, CallToolRequestParams, ClientRequest, JsonObject, ReadResourceRequest,
    ReadResourceRequestParams,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::{sleep, timeout};

use super::flight::{Flight, MAX_HOLD, Progress, SharedFlight};
use super::prompt::{self, Prompt};
use super::round::Round;
use super::{Link, Mcp, ServerError, Unavailable, http, resources, results};
use crate::effects::Job;

pub const MAX_QUESTIONS: u32 = 32;
/// Before repeating a request for a server that asks nothing, and only needs more time.
const POLL_DELAY: Duration = Duration::from_millis(250);
/// Errors that the MCP client makes up in the server's name, after which the call may have run.
const LOST_SESSION: [&str; 2] = ["Session expired", "streamable HTTP session was re-initialized"];

/// What a segment leaves for the next. It is sealed, since a server's state may hold anything.
#[derive(Deserialize, Serialize)]
struct Continuation {
    questions: u32,
    next: Next,
}

#[derive(Deserialize, Serialize)]
enum Next {
    /// The key of a held flight.
    Flight(String),
    Round(Round),
}

struct Segment<'a> {
    mcp: &'a Mcp,
    job: &'a Job,
    call: &'a McpCall,
    /// How many questions the call has asked.
    questions: u32,
    is_sent: AtomicBool,
}

/// How the server answered a request.
enum Reply {
    End(CallEnd),
    Again(Round),
}

/// A fault comes only with a segment that sent nothing.
pub async fn run(mcp: &Mcp, job: &Job, call: &McpCall) -> Result<CallEnd, SandboxFault> {
    let mut segment = Segment { mcp, job, call, questions: 0, is_sent: false.into() };
    let Some(Exchange { question, answer }) = &call.exchange else {
        return segment.start(Round::default()).await;
    };
    let opened = job.secrets.open(&question.sealed_continuation);
    let continuation = opened.and_then(|json| serde_json::from_str(&json).ok());
    let Some(Continuation { questions, next }) = continuation else { return Ok(CallEnd::Unknown) };
    segment.questions = questions;
    let response = match answer.as_ref().map(|answer| prompt::response(answer, &job.secrets)) {
        Some(None) => return Ok(CallEnd::Unknown),
        response => response.flatten(),
    };
    match next {
        Next::Flight(key) => Ok(segment.rejoin(&key, response).await),
        Next::Round(mut round) => {
            round.answer(response.unwrap_or_else(prompt::dismissal));
            if let Some(prompt) = round.next_prompt() {
                return Ok(segment.ask(prompt, Next::Round(round)));
            }
            match &round.refusal {
                Some(error) => Ok(after_visit(error, round.is_accepted())),
                None => segment.start(round).await,
            }
        }
    }
}

impl Segment<'_> {
    async fn start(&self, round: Round) -> Result<CallEnd, SandboxFault> {
        let Self { job, call, .. } = self;
        let attempt = Attempt { is_first: job.is_first, is_read_only: call.read_only, sent: 0 };
        if !attempt.is_harmless() {
            return Ok(CallEnd::Unknown);
        }
        match job.cancel.run_until_cancelled(self.connect_and_send(round)).await {
            Some(Ok(end)) => Ok(end),
            Some(Err(Unavailable::Sandbox(fault))) => Err(fault),
            Some(Err(Unavailable::Server(error))) => Ok(self.failed(&error, false)),
            None => {
                let sent = self.is_sent.load(Ordering::Relaxed).into();
                Ok(Attempt { sent, ..attempt }.cancelled())
            }
        }
    }

    async fn connect_and_send(&self, round: Round) -> Result<CallEnd, Unavailable> {
        let Self { mcp, job, call, .. } = self;
        let arguments =
            parse_arguments(&call.arguments_json).map_err(ServerError::InvalidArguments)?;
        let link = mcp.connect(job, &call.server, &call.listed_version, call.boot.as_ref()).await?;
        // The MCP client learns which arguments go in headers only from a listing.
        if let Operation::CallTool { uses_headers: true, .. } = call.operation
            && !link.is_listed()
        {
            super::list(&link).await?;
        }
        let ended = timeout(call.timeout, self.send(&link, &arguments, round)).await;
        Ok(ended.unwrap_or_else(|_| self.timed_out(&link, ServerError::Timeout(call.timeout))))
    }

    async fn send(&self, link: &Arc<Link>, arguments: &JsonObject, mut round: Round) -> CallEnd {
        let text = |name| arguments.get(name).and_then(Value::as_str).unwrap_or_default();
        loop {
            let input_responses = (!round.responses.is_empty()).then_some(round.responses);
            let request = match &self.call.operation {
                Operation::CallTool { name, .. } => {
                    let mut params =
                        CallToolRequestParams::new(name.clone()).with_arguments(arguments.clone());
                    params.input_responses = input_responses;
                    params.request_state = round.request_state;
                    ClientRequest::CallToolRequest(CallToolRequest::new(params))
                }
                Operation::ReadResource => {
                    let mut params = ReadResourceRequestParams::new(text("uri"));
                    params.input_responses = input_responses;
                    params.request_state = round.request_state;
                    ClientRequest::ReadResourceRequest(ReadResourceRequest::new(params))
                }
                Operation::ListResources => {
                    return match resources::list(link, text("cursor")).await {
                        Ok(output) => CallEnd::Ran(output),
                        Err(error) => self.errored(link, error),
                    };
                }
            };
            let is_repeat = self.is_sent.swap(true, Ordering::Relaxed);
            let reply = match Flight::send(link.clone(), request).await {
                Ok(flight) => self.follow(Arc::new(flight.into())).await,
                Err(error) => Reply::End(self.errored(link, error)),
            };
            round = match reply {
                Reply::End(CallEnd::NotRun(_)) if is_repeat => return CallEnd::Unknown,
                Reply::End(end) => return end,
                Reply::Again(round) => round,
            };
            sleep(POLL_DELAY).await;
        }
    }

    /// Takes up a call that its server holds open. With no response, only watches it.
    async fn rejoin(&self, key: &str, response: Option<Value>) -> CallEnd {
        let Self { mcp, job, call, .. } = self;
        let Some(flight) = mcp.held.get(key) else {
            // Its connection ended with the replica that had it.
            return if call.read_only { CallEnd::Undelivered } else { CallEnd::Unknown };
        };
        let link = flight.lock().await.link.clone();
        let (limit, late) = match response {
            Some(response) => {
                // From here the call ends with this effect, as any other does.
                mcp.held.release(key);
                flight.lock().await.listener.answer(response);
                (call.timeout, ServerError::Timeout(call.timeout))
            }
            None => (MAX_HOLD, ServerError::NoAnswer),
        };
        let reply = job.cancel.run_until_cancelled(timeout(limit, self.follow(flight))).await;
        mcp.held.release(key);
        match reply {
            Some(Ok(Reply::End(end))) => end,
            Some(Ok(Reply::Again(_))) => self.failed(&ServerError::EmptyRound, true),
            Some(Err(_)) => self.timed_out(&link, late),
            None => CallEnd::CancelUnconfirmed,
        }
    }

    /// Waits for a response or a question.
    async fn follow(&self, shared: SharedFlight) -> Reply {
        let mut flight = shared.lock().await;
        let round = match flight.progress().await {
            Progress::Asked(_) if self.questions >= MAX_QUESTIONS => {
                return Reply::End(self.failed(&ServerError::TooManyQuestions, true));
            }
            Progress::Asked(prompt) => {
                let key = self.mcp.held.hold(shared.clone());
                return Reply::End(self.ask(prompt, Next::Flight(key)));
            }
            Progress::Ended(Ok(result)) => match Round::of_result(&result) {
                Ok(Some(round)) => round,
                Ok(None) => return Reply::End(CallEnd::Ran(self.describe(&result).await)),
                Err(error) => return Reply::End(self.failed(&error, true)),
            },
            Progress::Ended(Err(error)) => {
                if let ServiceError::McpError(data) = &error
                    && let Some(round) = Round::of_error(data)
                {
                    round
                } else {
                    return Reply::End(self.errored(&flight.link, error));
                }
            }
        };
        match round.next_prompt() {
            Some(prompt) => Reply::End(self.ask(prompt, Next::Round(round))),
            None => Reply::Again(round),
        }
    }

    fn ask(&self, prompt: Prompt, next: Next) -> CallEnd {
        if self.questions >= MAX_QUESTIONS {
            return self.failed(&ServerError::TooManyQuestions, true);
        }
        let holds_connection = matches!(next, Next::Flight(_));
        let continuation = Continuation { questions: self.questions + 1, next };
        let json = serde_json::to_string(&continuation).expect("its keys are strings");
        let sealed_continuation = self.job.secrets.seal(&json);
        CallEnd::NeedsInput(Box::new(InputRequested {
            holds_connection,
            sealed_continuation,
            ..prompt.into()
        }))
    }

    async fn describe(&self, result: &Value) -> ToolOutput {
        let parts = match self.call.operation {
            Operation::ReadResource => results::of_resource(result),
            _ => results::of_tool(result),
        };
        parts.into_output(&self.mcp.images, &self.job.session).await
    }

    fn errored(&self, link: &Link, error: ServiceError) -> CallEnd {
        let (error, was_received) = match error {
            ServiceError::McpError(error)
                if LOST_SESSION.iter().any(|it| error.message.starts_with(it)) =>
            {
                (ServerError::Connection(error.message.into()), true)
            }
            ServiceError::McpError(error) => return CallEnd::Ran(ToolOutput::error(error.message)),
            error => (link.explain(&error), !http::was_never_delivered(&error)),
        };
        link.retire();
        self.failed(&error, was_received)
    }

    fn timed_out(&self, link: &Link, error: ServerError) -> CallEnd {
        link.retire();
        self.failed(&error, true)
    }

    fn failed(&self, error: &ServerError, was_received: bool) -> CallEnd {
        let failure = format!("The MCP server {:?} failed: {error}", self.call.server.name);
        match (was_received || self.questions > 0, self.call.read_only) {
            (false, _) => CallEnd::NotRun(failure + "\nThe call was not run."),
            (true, false) => CallEnd::Unanswered(
                failure + "\nThe call may have run in whole or in part. Check before repeating it.",
            ),
            (true, true) => CallEnd::Unanswered(failure),
        }
    }
}

/// The result of a call that the server refused until a person had visited a page.
fn after_visit(error: &str, is_accepted: bool) -> CallEnd {
    let advice = if is_accepted {
        "The server needs the user to visit a page, and they have agreed. Make the call again."
    } else {
        "The server needs the user to visit a page, and they have not agreed."
    };
    CallEnd::Ran(ToolOutput::error(format!("{error}\n[{advice}]")))
}
