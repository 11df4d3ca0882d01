//! Runs, follows and cancels executions: shell commands and Python cells. The guest runs each
//! execution id at most once, so repeating a request attaches to the first run.

use berth_api::sandbox::v1::stream_execution_request::Execution;
use berth_api::sandbox::v1::stream_execution_response::Update;
use berth_api::sandbox::v1::{self as api, ExecRequest, RunPythonRequest};
use berth_shared::id::ClientId;
use berth_shared::status;
use berth_wire::message::{
    self, Chunk, Display, Event, Execute, ExecutionResult, Job, MAX_DISPLAY_BYTES, MAX_DISPLAYS,
    MAX_TOOL_REQUEST_BYTES, Offsets, Program, ToolAnswer, ToolRequest,
};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use tonic::Status;

use super::{fields, one_shot, results};
use crate::api::status::status_of_effect;
use crate::link::{Call, Link};

const DEFAULT_TIMEOUT_MS: u64 = 60_000;
const MAX_TOOLS: usize = 10_000;
const MAX_SOURCE_BYTES: usize = 4 << 20;

pub async fn exec(link: &Link, request: ExecRequest) -> Result<api::ExecResponse, Status> {
    let mut watch = Watch::start(link, command(link, request)?).await?;
    let result = watch.result().await?;
    let blocked_requests = link.blocked().end(&watch.id);
    Ok(api::ExecResponse { blocked_requests, ..results::command(watch.id, result) })
}

pub async fn run_python(
    link: &Link,
    request: RunPythonRequest,
) -> Result<api::RunPythonResponse, Status> {
    let mut watch = Watch::start(link, cell(link, request, Vec::new())?).await?;
    let result = watch.result().await?;
    let blocked_requests = link.blocked().end(&watch.id);
    Ok(api::RunPythonResponse {
        blocked_requests,
        ..results::cell(watch.id, result, watch.displays)
    })
}

pub async fn stream_execution(
    link: &Link,
    request: api::StreamExecutionRequest,
) -> Result<BoxStream<'static, Result<api::StreamExecutionResponse, Status>>, Status> {
    let follow = Some(Offsets {
        stdout: fields::count("stdout_offset", request.stdout_offset)?,
        stderr: fields::count("stderr_offset", request.stderr_offset)?,
    });
    let execute = match request.execution {
        Some(Execution::Exec(request)) => command(link, request)?,
        Some(Execution::Python(python)) => cell(link, python, request.tools)?,
        Some(Execution::Attach(name)) => {
            let id = ClientId::parse("execution_id", &name.execution_id)?.into();
            fields::check_boot(link, &name.boot_id)?;
            Execute { id, ..Execute::default() }
        }
        None => return Err(status::invalid("execution", "set one of exec, python and attach")),
    };
    let answer = request.answer.map(answer).transpose()?;
    let watch =
        Watch::start(link, Execute { follow, answer, peek: request.peek, ..execute }).await?;
    let output = |Chunk { offset, data }| api::Output { offset: offset.cast_signed(), data };
    let updates = futures::stream::try_unfold(Some(watch), move |watch| async move {
        let Some(mut watch) = watch else { return Ok(None) };
        let (update, rest) = match watch.next().await? {
            Step::Stdout(chunk) => (Update::Stdout(output(chunk)), Some(watch)),
            Step::Stderr(chunk) => (Update::Stderr(output(chunk)), Some(watch)),
            Step::Asked(ToolRequest { index, name, arguments_json }) => (
                Update::ToolRequest(api::ToolRequest {
                    index: index.cast_signed(),
                    name,
                    arguments_json,
                }),
                None,
            ),
            Step::Running => return Ok(None),
            Step::Ended(result) if result.cell.is_some() => {
                (Update::Python(results::cell(watch.id, *result, watch.displays)), None)
            }
            Step::Ended(result) => (Update::Exec(results::command(watch.id, *result)), None),
        };
        Ok(Some((api::StreamExecutionResponse { update: Some(update) }, rest)))
    });
    let blocked = link.blocked().clone();
    let add_blocked = move |mut response: api::StreamExecutionResponse| {
        match &mut response.update {
            Some(Update::Exec(it)) => it.blocked_requests = blocked.end(&it.execution_id),
            Some(Update::Python(it)) => it.blocked_requests = blocked.end(&it.execution_id),
            _ => {}
        }
        response
    };
    Ok(updates.map_ok(add_blocked).boxed())
}

pub async fn cancel_execution(
    link: &Link,
    request: api::CancelExecutionRequest,
) -> Result<api::CancelExecutionResponse, Status> {
    let id = ClientId::parse("execution_id", &request.execution_id)?;
    fields::check_boot(link, &request.boot_id)?;
    link.cancel(&id).await?;
    Ok(api::CancelExecutionResponse {})
}

fn command(link: &Link, request: ExecRequest) -> Result<Execute, Status> {
    let timeout_ms = fields::timeout_ms(request.timeout)?.unwrap_or(DEFAULT_TIMEOUT_MS);
    let id = fields::execution_id(link, &request.execution_id, &request.boot_id)?;
    let job = if one_shot::is_asked_for(&request) {
        Job::OneShot(one_shot::check(link, request)?)
    } else {
        Job::Command(Program {
            source: fields::text("command", request.command, MAX_SOURCE_BYTES)?,
            interpreter: fields::name("shell", &request.shell)?,
            restart: request.restart,
            stdin: request.stdin,
            cwd: fields::cwd(link, request.cwd)?,
            take_over: request.take_over,
            ..Program::default()
        })
    };
    Ok(Execute { id, job: Some(job), timeout_ms, ..Execute::default() })
}

fn cell(link: &Link, request: RunPythonRequest, tools: Vec<String>) -> Result<Execute, Status> {
    if tools.len() > MAX_TOOLS {
        return Err(status::invalid(
            "tools",
            format!("has {} entries; use at most {MAX_TOOLS}", tools.len()),
        ));
    }
    tools.iter().try_for_each(|name| ClientId::parse("tools", name).map(drop))?;
    let program = Program {
        source: fields::text("code", request.code, MAX_SOURCE_BYTES)?,
        interpreter: fields::name("interpreter", &request.interpreter)?,
        tools,
        restart: request.restart,
        ..Program::default()
    };
    Ok(Execute {
        job: Some(Job::Cell(program)),
        timeout_ms: fields::timeout_ms(request.timeout)?.unwrap_or(DEFAULT_TIMEOUT_MS),
        id: fields::execution_id(link, &request.execution_id, &request.boot_id)?,
        ..Execute::default()
    })
}

fn answer(
    api::ToolAnswer { index, text, is_error }: api::ToolAnswer,
) -> Result<ToolAnswer, Status> {
    if text.len() > MAX_SOURCE_BYTES {
        return Err(status::invalid(
            "answer.text",
            format!("has {} bytes; use at most {MAX_SOURCE_BYTES}", text.len()),
        ));
    }
    Ok(ToolAnswer { index: index.cast_unsigned(), text, is_error })
}

/// A call that reports on one execution.
pub struct Watch {
    id: String,
    call: Call,
    is_peek: bool,
    displays: Vec<Display>,
}

enum Step {
    Stdout(Chunk),
    Stderr(Chunk),
    Ended(Box<ExecutionResult>),
    Asked(ToolRequest),
    Running,
}

impl Watch {
    pub async fn start(link: &Link, execute: Execute) -> Result<Self, Status> {
        let id = execute.id.clone();
        let is_peek = execute.peek;
        let call = link.call(message::Call::Execute(execute)).await?;
        Ok(Self { id, call, is_peek, displays: Vec::new() })
    }

    /// Waits for the execution to end. Only for a call that did not ask to follow the output.
    pub async fn result(&mut self) -> Result<ExecutionResult, Status> {
        match self.next().await? {
            Step::Ended(result) => Ok(*result),
            _ => Err(status_of_effect(self.call.reject("output that nobody asked for"))),
        }
    }

    async fn next(&mut self) -> Result<Step, Status> {
        loop {
            let update = self.call.receive::<message::Update>().await;
            let problem = match update.map_err(status_of_effect)?.event {
                Some(Event::Stdout(chunk)) => return Ok(Step::Stdout(chunk)),
                Some(Event::Stderr(chunk)) => return Ok(Step::Stderr(chunk)),
                Some(Event::Ended(result)) => return Ok(Step::Ended(result)),
                Some(Event::Running(())) if self.is_peek => return Ok(Step::Running),
                Some(Event::Display(Display { media_type, data })) if media_type.len() <= 128 => {
                    // Copy the data, so that a small result cannot keep a large message buffer
                    // alive.
                    self.displays.push(Display { media_type, data: data.to_vec().into() });
                    let size: usize = self.displays.iter().map(|each| each.data.len()).sum();
                    if self.displays.len() <= MAX_DISPLAYS && size <= MAX_DISPLAY_BYTES {
                        continue;
                    }
                    "more rich results than a cell may have"
                }
                Some(Event::Asked(request))
                    if request.name.len() + request.arguments_json.len()
                        <= MAX_TOOL_REQUEST_BYTES =>
                {
                    return Ok(Step::Asked(request));
                }
                Some(Event::Display(_) | Event::Asked(_) | Event::Running(())) | None => {
                    "an update that makes no sense"
                }
            };
            return Err(status_of_effect(self.call.reject(problem)));
        }
    }
}
