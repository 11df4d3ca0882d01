//! Tests terminals and forwarded ports through the API. `cli/` tests the commands that use them.

mod ports;
mod terminals;

use berth_api::v1::attach_terminal_response::Update;
use berth_api::v1::{AttachTerminalRequest, AttachTerminalResponse};
use berth_tests::WAIT_TIMEOUT;
use futures::channel::mpsc;
use tonic::{Status, Streaming};

use crate::sessions::Chat;

/// A client that is attached to a terminal.
struct Terminal {
    requests: mpsc::UnboundedSender<AttachTerminalRequest>,
    responses: Streaming<AttachTerminalResponse>,
    run_id: String,
    output: Vec<u8>,
    /// Where the output so far ends.
    offset: i64,
}

fn named(name: &str, command: &str) -> AttachTerminalRequest {
    AttachTerminalRequest {
        session_id: "a".into(),
        terminal_id: name.into(),
        command: command.into(),
        ..Default::default()
    }
}

async fn next<T>(responses: &mut Streaming<T>) -> Result<Option<T>, Status> {
    tokio::time::timeout(WAIT_TIMEOUT, responses.message()).await.expect("a response comes")
}

impl Terminal {
    async fn attach(chat: &Chat, first: AttachTerminalRequest) -> Result<Self, Status> {
        let (requests, all) = mpsc::unbounded();
        let offset = first.output_offset;
        requests.unbounded_send(first).unwrap();
        let mut responses = chat.workspace().attach_terminal(all).await?.into_inner();
        let first = next(&mut responses).await?.unwrap().update;
        let Some(Update::Attached(attached)) = first else { panic!("{first:?}") };
        Ok(Self { requests, responses, run_id: attached.run_id, output: Vec::new(), offset })
    }

    fn send(&self, request: AttachTerminalRequest) {
        self.requests.unbounded_send(request).unwrap();
    }

    fn types(&self, keys: &str) {
        self.send(AttachTerminalRequest { input: keys.to_owned().into(), ..Default::default() });
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.output).into()
    }

    /// Takes one update, and returns the exit code if that is what it was.
    async fn step(&mut self) -> Result<Option<i32>, Status> {
        match next(&mut self.responses).await?.unwrap().update.unwrap() {
            Update::Output(output) => {
                assert_eq!(output.offset, self.offset);
                self.offset += output.data.len() as i64;
                self.output.extend(output.data);
            }
            Update::ExitCode(code) => return Ok(Some(code)),
            Update::Attached(_) | Update::InputOffset(_) => {}
        }
        Ok(None)
    }

    async fn shows(&mut self, text: &str) {
        while !self.text().contains(text) {
            assert_eq!(self.step().await.unwrap(), None, "no {text:?} in {:?}", self.text());
        }
    }

    async fn end(&mut self) -> Result<i32, Status> {
        loop {
            if let Some(code) = self.step().await? {
                return Ok(code);
            }
        }
    }
}
