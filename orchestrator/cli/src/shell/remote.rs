//! Stays attached to a terminal through outages. Offsets in both directions make sure that no output
//! is shown twice, and no key is typed twice.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use berth_api::sandbox::v1::{TerminalOutput, TerminalSize};
use berth_api::v1::AttachTerminalRequest;
use berth_api::v1::attach_terminal_response::Update;
use futures::Stream;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep};
use tonic::Status;

use super::keyboard::Typed;
use super::screen::Screen;
use crate::client::Client;

const FIRST_RETRY_DELAY: Duration = Duration::from_millis(250);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(2);

pub struct Remote<'a> {
    pub client: &'a Client,
    /// The first message of the next call.
    pub request: AttachTerminalRequest,
    pub typed: &'a watch::Sender<Typed>,
    pub size: &'a watch::Sender<Option<TerminalSize>>,
    pub screen: &'a mut Screen,
}

impl Remote<'_> {
    /// Returns the program's exit code.
    pub async fn run(mut self) -> Result<i32> {
        let mut outage_start = None;
        loop {
            let error = match self.follow(&mut outage_start).await? {
                Ok(code) => return Ok(code),
                Err(status) => self.client.explain(status),
            };
            // A command that may have started is not sent again.
            let can_repeat = self.request.command.is_empty() || !self.request.run_id.is_empty();
            let waited = outage_start.map_or(Duration::ZERO, |start| start.elapsed());
            if error.is_rejection() || !can_repeat || waited >= self.client.reconnect_timeout() {
                return Err(error.into());
            }
            if outage_start.is_none() {
                outage_start = Some(Instant::now());
                self.screen.note("[the connection was lost; reconnecting]").await?;
            }
            sleep(waited.clamp(FIRST_RETRY_DELAY, MAX_RETRY_DELAY)).await;
        }
    }

    /// Makes one call. The inner result is how that ended.
    async fn follow(&mut self, outage_start: &mut Option<Instant>) -> Result<Result<i32, Status>> {
        let (mut workspace, _connection) = self.client.workspace_alone();
        let attached = Arc::new(Notify::new());
        let mut responses = match workspace.attach_terminal(self.requests(attached.clone())).await {
            Ok(responses) => responses.into_inner(),
            Err(status) => return Ok(Err(status)),
        };
        loop {
            let update = match responses.message().await {
                Ok(Some(response)) => response.update,
                Ok(None) => return Ok(Err(Status::unavailable("the server ended the stream"))),
                Err(status) => return Ok(Err(status)),
            };
            match update {
                Some(Update::Attached(terminal)) => {
                    self.request.run_id = terminal.run_id;
                    attached.notify_one();
                    *outage_start = None;
                }
                Some(Update::Output(output)) => self.show(output).await?,
                Some(Update::InputOffset(offset)) => {
                    self.typed.send_modify(|typed| typed.acknowledge(offset))
                }
                Some(Update::ExitCode(code)) => return Ok(Ok(code)),
                None => {}
            }
        }
    }

    async fn show(&mut self, TerminalOutput { offset, data }: TerminalOutput) -> Result<()> {
        let missed = offset.saturating_sub(self.request.output_offset);
        if missed > 0 {
            self.screen.note(&format!("[{missed} bytes of output are no longer kept]")).await?;
        }
        self.request.output_offset = offset.saturating_add(data.len() as i64);
        self.screen.write(&data).await
    }

    fn requests(&self, attached: Arc<Notify>) -> impl Stream<Item = AttachTerminalRequest> + use<> {
        let (mut typed, mut size) = (self.typed.subscribe(), self.size.subscribe());
        let first = AttachTerminalRequest { size: *size.borrow(), ..self.request.clone() };
        async_stream::stream! {
            yield first;
            // Without the run's id, a retry could start another shell and type everything again.
            attached.notified().await;
            let mut sent = 0;
            loop {
                let (input_offset, input) = typed.borrow_and_update().since(sent);
                sent = input_offset + input.len() as i64;
                if !input.is_empty() {
                    yield AttachTerminalRequest { input: input.into(), input_offset, ..Default::default() };
                }
                tokio::select! {
                    Ok(()) = typed.changed() => {}
                    Ok(()) = size.changed() => {
                        let size = *size.borrow_and_update();
                        yield AttachTerminalRequest { size, ..Default::default() };
                    }
                    else => break,
                }
            }
        }
    }
}
