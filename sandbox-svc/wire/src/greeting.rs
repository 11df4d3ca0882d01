//! The handshake that starts a connection.
//!
//! A guest's stdin and stdout outlive the service, so a new connection may begin in the middle of
//! an old frame, in both directions. The service first sends enough zeros to complete any frame and
//! make it invalid, so that the guest starts looking for `HELLO`. The guest's answer repeats the
//! service's nonce, and the service skips everything before it.

use std::io;

use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::frame::{HEADER, MAX_PAYLOAD};

/// Raise this when a change to frames or messages would confuse a guest that is already running.
/// Adding a field or a call would not. The greeting itself must never change.
pub const VERSION: u32 = 1;

const HELLO: &[u8] = b"\xB5berth service";
const WELCOME: &[u8] = b"\xB5berth guest";
const PADDING: usize = MAX_PAYLOAD + 2 * HEADER + 1;
/// Far more than the pipes and the engine can hold of an earlier connection's output.
const MAX_STALE_BYTES: u64 = 64 << 20;

/// The service's side of the handshake. Returns the guest's version.
pub async fn greet(
    input: &mut (impl AsyncBufRead + Unpin),
    output: &mut (impl AsyncWrite + Unpin),
    nonce: u128,
) -> io::Result<u32> {
    let nonce = format!("{nonce:032x}");
    let mut hello = vec![0; PADDING];
    hello.extend([HELLO, nonce.as_bytes()].concat());
    let send = async {
        output.write_all(&hello).await?;
        output.flush().await
    };
    let welcome = [WELCOME, nonce.as_bytes()].concat();
    let mut bounded = (&mut *input).take(MAX_STALE_BYTES);
    tokio::try_join!(send, skip_past(&mut bounded, &welcome))?;
    input.read_u32_le().await
}

/// The guest's side of the handshake. It has no timeout.
pub async fn answer(
    input: &mut (impl AsyncBufRead + Unpin),
    output: &mut (impl AsyncWrite + Unpin),
    version: u32,
) -> io::Result<()> {
    skip_past(input, HELLO).await?;
    let mut nonce = [0; 32];
    input.read_exact(&mut nonce).await?;
    output.write_all(&[WELCOME, &nonce, &version.to_le_bytes()].concat()).await?;
    output.flush().await
}

/// The marker's first byte occurs nowhere else in it, so a failed match needs no backtracking.
async fn skip_past(input: &mut (impl AsyncBufRead + Unpin), marker: &[u8]) -> io::Result<()> {
    skip_past_byte(input, marker[0]).await?;
    let mut matched = 1;
    while matched < marker.len() {
        match input.read_u8().await? {
            byte if byte == marker[matched] => matched += 1,
            byte => {
                if byte != marker[0] {
                    skip_past_byte(input, marker[0]).await?;
                }
                matched = 1;
            }
        }
    }
    Ok(())
}

async fn skip_past_byte(input: &mut (impl AsyncBufRead + Unpin), wanted: u8) -> io::Result<()> {
    loop {
        let mut buffered = input.fill_buf().await?;
        if buffered.is_empty() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let whole = buffered;
        let skipped = io::BufRead::skip_until(&mut buffered, wanted)?;
        let found = whole[skipped - 1] == wanted;
        input.consume(skipped);
        if found {
            return Ok(());
        }
    }
}
