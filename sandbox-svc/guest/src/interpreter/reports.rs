//! Parses a driver script's report on a program, which is lines of `NUMBER KIND VALUE`.
//!
//! `exit` ends the report, and its value is the exit status. For `stdin` the value is unused. For
//! every other kind it is a length, and that many bytes follow. The user's code can write to this
//! pipe too, so everything is bounded.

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

    /// Reads the report on program `number` into `done`. After an error the driver cannot be used
    /// again.
    pub async fn read(
        &mut self,
        number: u64,
        done: &mut Done,
        stdin_opened: &Notify,
        mut call_tool: impl AsyncFnMut(String) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut display_bytes_left = MAX_DISPLAY_BYTES;
        loop {
            let mut line = String::new();
            (&mut self.0).take(MAX_LINE).read_line(&mut line).await?;
            let (program, kind, value) = parse(&line).ok_or(io::ErrorKind::InvalidData)?;
            match kind {
                // An interrupt that arrives as a command ends can make a shell report it twice.
                _ if program != number => {}
                "stdin" => stdin_opened.notify_one(),
                "call" => {
                    call_tool(
                        String::from_utf8_lossy(&self.bytes(value, MAX_TOOL_REQUEST_BYTES).await?)
                            .into(),
                    )
                    .await?
                }
                "exit" => {
                    done.result.exit_code = i32::from(value as u8);
                    return Ok(());
                }
                media_type if media_type.contains('/') && done.displays.len() < MAX_DISPLAYS => {
                    let data = self.bytes(value, display_bytes_left).await?.into();
                    display_bytes_left -= value;
                    done.displays.push(Display { media_type: media_type.to_owned(), data });
                }
                _ => {
                    let cell = done.result.cell.get_or_insert_default();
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

    async fn bytes(&mut self, length: usize, limit: usize) -> io::Result<Vec<u8>> {
        if length > limit {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut bytes = vec![0; length];
        self.0.read_exact(&mut bytes).await?;
        Ok(bytes)
    }
}

fn parse(line: &str) -> Option<(u64, &str, usize)> {
    let (program, rest) = line.strip_suffix('\n')?.split_once(' ')?;
    let (kind, value) = rest.split_once(' ')?;
    Some((program.parse().ok()?, kind, value.parse().ok()?))
}

/// Gives an error to a cell whose interpreter died, so that it is not mistaken for a success.
pub fn report_interpreter_exit(done: &mut Done) {
    let status = done.result.exit_code;
    let cell = done.result.cell.get_or_insert_default();
    cell.error_name = "InterpreterExit".to_owned();
    cell.error_message = format!("Python ended with status {status}, and its variables are lost");
}
