//! What a driver says about a program, as lines of `NUMBER KIND VALUE`.
//!
//! `exit` ends the report, and its value is the exit status. For every other kind the value is a
//! length, and that many bytes follow. The user's code can write here too, so all of it is bounded.

use std::fs::File;
use std::io;

use berth_wire::message::{Display, MAX_DISPLAY_BYTES, MAX_DISPLAYS, MAX_TOOL_REQUEST_BYTES};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::unix::pipe;
use tokio::sync::Notify;

use crate::execution::Done;

const MAX_LINE: u64 = 128;
/// The Python driver shortens each text to just under this.
const MAX_TEXT: usize = 64 << 10;

pub struct Reports(BufReader<pipe::Receiver>);

impl Reports {
    pub fn new(fifo: File) -> io::Result<Self> {
        Ok(Self(BufReader::new(pipe::Receiver::from_file_unchecked(fifo)?)))
    }

    /// Reads the report on program `number` into `done`. After an error the driver is of no use.
    pub async fn read(
        &mut self,
        number: u64,
        done: &mut Done,
        stdin_opened: &Notify,
        mut call_tool: impl AsyncFnMut(String) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut display_room = MAX_DISPLAY_BYTES;
        loop {
            let mut line = String::new();
            (&mut self.0).take(MAX_LINE).read_line(&mut line).await?;
            let (about, kind, value) = parse(&line).ok_or(io::ErrorKind::InvalidData)?;
            match kind {
                // An interrupt that arrives as a command ends can make a shell report it twice.
                _ if about != number => {}
                "stdin" => stdin_opened.notify_one(),
                "call" => {
                    call_tool(
                        String::from_utf8_lossy(&self.bytes(value, MAX_TOOL_REQUEST_BYTES).await?)
                            .into(),
                    )
                    .await?
                }
                "exit" => {
                    done.outcome.exit_code = i32::from(value as u8);
                    return Ok(());
                }
                media_type if media_type.contains('/') && done.displays.len() < MAX_DISPLAYS => {
                    let data = self.bytes(value, display_room).await?.into();
                    display_room -= value;
                    done.displays.push(Display { media_type: media_type.to_owned(), data });
                }
                _ => {
                    let cell = done.outcome.cell.get_or_insert_default();
                    let field = match kind {
                        "value" => &mut cell.value,
                        "name" => &mut cell.error_name,
                        "message" => &mut cell.error_message,
                        "traceback" => &mut cell.traceback,
                        _ => return Err(io::ErrorKind::InvalidData.into()),
                    };
                    *field = String::from_utf8_lossy(&self.bytes(value, MAX_TEXT).await?).into();
                }
            }
        }
    }

    async fn bytes(&mut self, length: usize, most: usize) -> io::Result<Vec<u8>> {
        if length > most {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut bytes = vec![0; length];
        self.0.read_exact(&mut bytes).await?;
        Ok(bytes)
    }
}

fn parse(line: &str) -> Option<(u64, &str, usize)> {
    let (about, rest) = line.strip_suffix('\n')?.split_once(' ')?;
    let (kind, value) = rest.split_once(' ')?;
    Some((about.parse().ok()?, kind, value.parse().ok()?))
}

/// Gives a cell whose interpreter died an error, so that it is not taken for a success.
pub fn blame_interpreter(done: &mut Done) {
    let status = done.outcome.exit_code;
    let cell = done.outcome.cell.get_or_insert_default();
    cell.error_name = "InterpreterExit".to_owned();
    cell.error_message = format!("Python ended with status {status}, and its variables are lost");
}
