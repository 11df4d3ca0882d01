//! Relays a WebSocket, and takes secrets out of the host's messages.
//!
//! Messages of any size pass in bounded memory, since a large one is sent on in fragments.

use std::io;
use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use super::redact::{Redacting, Redactor};

const FRAGMENT_BYTES: u64 = 256 << 10;
const MAX_CONTROL_BYTES: usize = 125;

// The bits of a frame's first two bytes, from RFC 6455.
const FINAL: u8 = 0x80;
const RESERVED: u8 = 0x70;
const CONTROL: u8 = 0x08;
const MASKED: u8 = 0x80;
const CONTINUATION: u8 = 0;

pub async fn relay(
    client: impl AsyncRead + AsyncWrite,
    server: impl AsyncRead + AsyncWrite,
    redactor: Arc<Redactor>,
) -> io::Result<()> {
    let (mut from_client, mut to_client) = tokio::io::split(client);
    let (from_server, mut to_server) = tokio::io::split(server);
    let outward = async {
        tokio::io::copy(&mut from_client, &mut to_server).await?;
        to_server.shutdown().await
    };
    let inward = async {
        redact_frames(BufReader::new(from_server), &mut to_client, redactor).await?;
        to_client.shutdown().await
    };
    tokio::try_join!(outward, inward).map(drop)
}

pub async fn redact_frames(
    mut input: impl AsyncRead + Unpin,
    mut output: impl AsyncWrite + Unpin,
    redactor: Arc<Redactor>,
) -> io::Result<()> {
    let mut message = Redacting::new(redactor.clone());
    loop {
        let first = match input.read_u8().await {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(()),
            first => first?,
        };
        let second = input.read_u8().await?;
        let mut left = match second & !MASKED {
            126 => input.read_u16().await?.into(),
            127 => input.read_u64().await?,
            short => short.into(),
        };
        let is_control = first & CONTROL != 0;
        // A masked or compressed payload could hide a secret.
        let is_opaque = first & RESERVED != 0 || second & MASKED != 0;
        if is_opaque || (is_control && left > MAX_CONTROL_BYTES as u64) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut opcode = first & !FINAL;
        loop {
            let mut payload = vec![0; left.min(FRAGMENT_BYTES) as usize];
            input.read_exact(&mut payload).await?;
            left -= payload.len() as u64;
            let is_last = left == 0 && first & FINAL != 0;
            if is_control {
                payload = redactor.whole(&payload);
                payload.truncate(MAX_CONTROL_BYTES);
            } else {
                payload = message.push(&payload);
                if is_last {
                    payload.extend(message.finish());
                }
            }
            output
                .write_all(&frame(if is_last { FINAL | opcode } else { opcode }, &payload))
                .await?;
            output.flush().await?;
            if left == 0 {
                break;
            }
            opcode = CONTINUATION;
        }
    }
}

fn frame(first: u8, payload: &[u8]) -> Vec<u8> {
    let mut frame = vec![first];
    match u16::try_from(payload.len()) {
        Ok(short @ ..126) => frame.push(short as u8),
        Ok(length) => frame.extend([126].into_iter().chain(length.to_be_bytes())),
        Err(_) => frame.extend([127].into_iter().chain((payload.len() as u64).to_be_bytes())),
    }
    frame.extend(payload);
    frame
}

#[cfg(test)]
mod tests {
    use super::super::redact::Echo;
    use super::*;

    const TEXT: u8 = 1;
    const PING: u8 = 9;

    async fn relayed(frames: &[Vec<u8>]) -> io::Result<Vec<u8>> {
        let redactor = Redactor::new(Echo::forms("the-secret", "#").collect()).unwrap();
        let mut output = Vec::new();
        redact_frames(&frames.concat()[..], &mut output, Arc::new(redactor)).await?;
        Ok(output)
    }

    #[tokio::test]
    async fn a_secret_is_found_across_fragments_with_a_ping_between_them() {
        let frames = [
            frame(TEXT, b"a the-"),
            frame(FINAL | PING, b"the-secret"),
            frame(FINAL, b"secret the"),
        ];
        let expected = [frame(TEXT, b"a "), frame(FINAL | PING, b"#"), frame(FINAL, b"# the")];
        assert_eq!(relayed(&frames).await.unwrap(), expected.concat());
    }

    #[tokio::test]
    async fn a_large_message_is_sent_on_in_fragments() {
        let payload = vec![b' '; FRAGMENT_BYTES as usize + 200];
        let (first, rest) = payload.split_at(FRAGMENT_BYTES as usize);
        let expected = [frame(TEXT, first), frame(FINAL, rest)].concat();
        assert!(relayed(&[frame(FINAL | TEXT, &payload)]).await.unwrap() == expected);
    }

    #[tokio::test]
    async fn a_frame_that_cannot_be_read_ends_the_connection() {
        assert!(relayed(&[frame(FINAL | 0x40 | TEXT, b"compressed")]).await.is_err());
        assert!(relayed(&[vec![FINAL | TEXT, MASKED, 1, 2, 3, 4]]).await.is_err());
    }
}
