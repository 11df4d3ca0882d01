//! Starts, lists and signals background processes, and writes to their input.

use std::time::{Duration, UNIX_EPOCH};

use berth_api::sandbox::v1 as api;
use berth_shared::id::ClientId;
use berth_shared::page;
use berth_shared::status::invalid;
use berth_wire::message::{Call, Execute, Input, Job, Process, Program, Signal};
use tonic::Status;

use super::execution::Watch;
use super::fields;
use crate::api::status::status_of_effect;
use crate::link::Link;

/// The command is one argument of its shell, and Linux limits those to 128 KiB.
pub(super) const MAX_COMMAND_BYTES: usize = 120 << 10;
const MAX_SIGNAL_BYTES: usize = 32;

pub async fn start_process(
    link: &Link,
    request: api::StartProcessRequest,
) -> Result<api::StartProcessResponse, Status> {
    let command = fields::required("command", request.command)?;
    if request.tty && !link.takes_tty() {
        return Err(invalid("tty", "an older Berth started this sandbox; park the sandbox first"));
    }
    let program = Program {
        source: fields::text("command", command, MAX_COMMAND_BYTES)?,
        interpreter: fields::name("shell", &request.shell)?,
        open_stdin: request.open_stdin,
        tty: request.tty,
        cwd: fields::cwd(link, request.cwd)?,
        ..Program::default()
    };
    let execute = Execute {
        job: Some(Job::Process(program)),
        timeout_ms: fields::timeout_ms(request.timeout)?.unwrap_or(0),
        id: fields::execution_id(link, &request.execution_id, &request.boot_id)?,
        ..Execute::default()
    };
    let started = link.ask(Call::Execute(execute)).await.map_err(status_of_effect)?;
    Ok(api::StartProcessResponse { process: Some(process(started)) })
}

pub async fn list_processes(
    link: &Link,
    request: api::ListProcessesRequest,
) -> Result<api::ListProcessesResponse, Status> {
    let (page, size) = fields::page(request.page_size, &request.page_token)?;
    let call = link.call(Call::ListProcesses(page)).await?;
    let (processes, more) = call.receive_list::<Process>(size).await?;
    let last = if more { processes.last() } else { None };
    Ok(api::ListProcessesResponse {
        next_page_token: last.map(|last| page::token(&last.id)).unwrap_or_default(),
        processes: processes.into_iter().map(process).collect(),
    })
}

pub async fn signal_process(
    link: &Link,
    request: api::SignalProcessRequest,
) -> Result<api::SignalProcessResponse, Status> {
    let id = ClientId::parse("execution_id", &request.execution_id)?.into();
    let name = fields::text("signal", request.signal, MAX_SIGNAL_BYTES)?;
    let signal = Signal { id, name: if name.is_empty() { "TERM".to_owned() } else { name } };
    link.ask::<()>(Call::Signal(signal)).await.map_err(status_of_effect)?;
    Ok(api::SignalProcessResponse {})
}

pub async fn write_process_input(
    link: &Link,
    request: api::WriteProcessInputRequest,
) -> Result<api::WriteProcessInputResponse, Status> {
    let id = ClientId::parse("execution_id", &request.execution_id)?.into();
    let input = Input { id, data: request.data, close: request.close };
    let write_id = ClientId::optional("write_id", &request.write_id)?;
    fields::check_boot(link, &request.boot_id)?;
    if let Some(id) = write_id {
        let write = Execute { id: id.into(), job: Some(Job::Input(input)), ..Execute::default() };
        Watch::start(link, write).await?.result().await?;
    } else {
        link.ask::<()>(Call::WriteInput(input)).await.map_err(status_of_effect)?;
    }
    Ok(api::WriteProcessInputResponse {})
}

fn process(Process { id, command, pid, started_ms, exit_code }: Process) -> api::Process {
    let start_time = UNIX_EPOCH.checked_add(Duration::from_millis(started_ms)).map(Into::into);
    api::Process { execution_id: id, command, pid, start_time, exit_code }
}
