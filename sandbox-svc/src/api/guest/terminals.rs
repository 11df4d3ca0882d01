//! Attaches to, lists and closes terminals.

use std::time::{Duration, UNIX_EPOCH};

use berth_api::sandbox::v1 as api;
use berth_api::sandbox::v1::attach_terminal_response::Update;
use berth_shared::id::ClientId;
use berth_shared::status::invalid;
use berth_shared::{page, reason};
use berth_wire::message::{
    Attach, Call, Cause, Keys, Size, TerminalEvent, TerminalInfo, TerminalUpdate,
};
use berth_wire::{MAX_BULK, Sender};
use futures::stream::BoxStream;
use futures::{Stream, TryStreamExt};
use prost::Message;
use tonic::{Code, Status};

use super::duplex::{duplex, with_reason_for};
use super::fields;
use super::processes::MAX_COMMAND_BYTES;
use crate::link::{Link, LinkError};

const MAX_TERM_BYTES: usize = 64;

pub async fn attach_terminal(
    link: &Link,
    first: api::AttachTerminalRequest,
    mut rest: impl Stream<Item = Result<api::AttachTerminalRequest, Status>> + Send + Unpin + 'static,
) -> Result<BoxStream<'static, Result<api::AttachTerminalResponse, Status>>, Status> {
    let attach = attachment(&first)?;
    let has_writer = !attach.writer_id.is_empty();
    let mut next = Some(keys(first, has_writer)?);
    let mut call = link.attach_terminal(attach).await?;
    let attached = Update::Attached(terminal(call.receive().await.map_err(status)?));
    let sender = call.sender();
    let requests = async move {
        while let Some(keys_now) = next {
            send(&sender, keys_now).await;
            next = rest.try_next().await?.map(|it| keys(it, has_writer)).transpose()?;
        }
        Ok(())
    };
    let responses = async_stream::try_stream! {
        yield api::AttachTerminalResponse { update: Some(attached) };
        let mut has_exited = false;
        while !has_exited {
            let TerminalUpdate { event } = call.receive().await?;
            has_exited = matches!(event, Some(TerminalEvent::Exited(_)));
            yield api::AttachTerminalResponse { update: event.map(update) };
        }
    };
    Ok(duplex(requests, responses))
}

pub async fn list_terminals(
    link: Option<&Link>,
    request: api::ListTerminalsRequest,
) -> Result<api::ListTerminalsResponse, Status> {
    let (page, size) = fields::page(request.page_size, &request.page_token)?;
    let Some(link) = link else { return Ok(Default::default()) };
    let call = link.call(Call::ListTerminals(page)).await?;
    let (terminals, more) = call.receive_list::<TerminalInfo>(size).await?;
    let last = if more { terminals.last() } else { None };
    Ok(api::ListTerminalsResponse {
        next_page_token: last.map(|last| page::token(&last.id)).unwrap_or_default(),
        terminals: terminals.into_iter().map(terminal).collect(),
    })
}

pub async fn close_terminal(
    link: &Link,
    request: api::CloseTerminalRequest,
) -> Result<api::CloseTerminalResponse, Status> {
    let id = ClientId::parse("terminal_id", &request.terminal_id)?.into();
    link.ask::<()>(Call::CloseTerminal(id)).await.map_err(status)?;
    Ok(api::CloseTerminalResponse {})
}

fn attachment(request: &api::AttachTerminalRequest) -> Result<Attach, Status> {
    let run_id = fields::name("run_id", &request.run_id)?;
    let id = match ClientId::optional("terminal_id", &request.terminal_id)? {
        Some(id) => id,
        None if run_id.is_empty() => ClientId::generate(),
        None => return Err(invalid("terminal_id", "it is required with run_id")),
    };
    if run_id.is_empty() && request.output_offset != 0 {
        return Err(invalid("output_offset", "it needs the run_id that it counts from"));
    }
    let term = fields::text("term", request.term.clone(), MAX_TERM_BYTES)?;
    if !term.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.+".contains(&byte)) {
        return Err(invalid("term", format!("{term:?} is not a terminal's name, such as xterm")));
    }
    Ok(Attach {
        id: id.into(),
        run_id,
        command: fields::text("command", request.command.clone(), MAX_COMMAND_BYTES)?,
        term,
        size: request.size.map(size).transpose()?,
        output_offset: fields::count("output_offset", request.output_offset)?,
        writer_id: fields::name("writer_id", &request.writer_id)?,
    })
}

fn keys(request: api::AttachTerminalRequest, has_writer: bool) -> Result<Keys, Status> {
    if !has_writer && request.input_offset != 0 {
        return Err(invalid("input_offset", "it needs a writer_id in the first message"));
    }
    Ok(Keys {
        data: request.input,
        offset: fields::count("input_offset", request.input_offset)?,
        size: request.size.map(size).transpose()?,
    })
}

fn size(size: api::TerminalSize) -> Result<Size, Status> {
    let count = |field, count: i32| match u16::try_from(count) {
        Ok(count @ 1..) => Ok(u32::from(count)),
        _ => Err(invalid(field, format!("{count} is not from 1 to {}", u16::MAX))),
    };
    Ok(Size { rows: count("size.rows", size.rows)?, columns: count("size.columns", size.columns)? })
}

/// If the call has ended, its responses say why.
async fn send(to: &Sender, Keys { mut data, mut offset, mut size }: Keys) {
    while !data.is_empty() || size.is_some() {
        // Half leaves room for the other fields.
        let piece = data.split_to(data.len().min(MAX_BULK / 2));
        let length = piece.len() as u64;
        let keys = Keys { data: piece, offset, size: size.take() };
        let _ = to.send_bulk(&keys.encode_to_vec()).await;
        offset += length;
    }
}

fn update(event: TerminalEvent) -> Update {
    let count = |count: u64| count.try_into().unwrap_or(i64::MAX);
    match event {
        TerminalEvent::Output(chunk) => {
            Update::Output(api::TerminalOutput { offset: count(chunk.offset), data: chunk.data })
        }
        TerminalEvent::Typed(typed) => Update::InputOffset(count(typed)),
        TerminalEvent::Exited(code) => Update::ExitCode(code),
    }
}

fn terminal(info: TerminalInfo) -> api::Terminal {
    let TerminalInfo { id, run_id, command, started_ms, attachments } = info;
    let start_time = UNIX_EPOCH.checked_add(Duration::from_millis(started_ms)).map(Into::into);
    api::Terminal { terminal_id: id, run_id, command, start_time, attachments }
}

fn status(error: LinkError) -> Status {
    with_reason_for(Cause::NotFound, Code::NotFound, reason::TERMINAL_GONE, error)
}
