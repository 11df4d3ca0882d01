//! Fetches a file or folder from a sandbox.

use std::{
    io::{self, Read},
    path::PathBuf,
    pin::pin,
};

use anyhow::{Context, Result, bail};
use berth_api::v1::{DownloadRequest, DownloadResponse};
use berth_shared::{reason, status};
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use tokio::{sync::oneshot, task::spawn_blocking};
use tokio_util::{
    io::{StreamReader, SyncIoBridge},
    sync::CancellationToken,
};
use tonic::{Code, Status};

use super::unpack::unpack;
use crate::{
    client::{CallError, Client},
    ctrl_c, view,
};

type Pieces = BoxStream<'static, Result<DownloadResponse, Status>>;

pub async fn download(
    client: &Client,
    session_id: &str,
    path: &str,
    target: PathBuf,
) -> Result<()> {
    let mut pieces = open(client, session_id, path).await?;
    // Ctrl-C fails the download like any other break, so that its scratch folder is removed.
    let stop = CancellationToken::new();
    let stopped = stop.clone();
    let (incomplete, mut why_incomplete) = oneshot::channel();
    let archive = reader(Box::pin(async_stream::try_stream! {
        while let Some(piece) = stopped.run_until_cancelled(pieces.next()).await
            .ok_or_else(|| Status::cancelled("interrupted"))?
        {
            // This comes after a whole archive of all the other files.
            if let Some(error) = piece.as_ref().err().filter(|error| is_incomplete(error)) {
                let _unheard = incomplete.send(error.message().to_owned());
                break;
            }
            let piece = piece?;
            for warning in &piece.warnings {
                view::note(format!("[{warning}]"));
            }
            yield piece;
        }
    }));
    let failure = format!("cannot copy to {}", target.display());
    let mut unpacking = pin!(async { spawn_blocking(move || unpack(archive, &target)).await });
    let skipped = match ctrl_c::unless_pressed(&mut unpacking).await {
        Ok(skipped) => skipped,
        Err(pressed) => {
            stop.cancel();
            drop(unpacking.await);
            return Err(pressed.into());
        }
    };
    for link in skipped?.context(failure)? {
        view::note(format!("[left out {}, a link to nothing in the copy]", link.display()));
    }
    why_incomplete.try_recv().map_or(Ok(()), |why| bail!(why))
}

fn is_incomplete(error: &Status) -> bool {
    status::reason(error).as_deref() == Some(reason::FILES_UNREADABLE)
}

/// Reads no more of the path's archive than its first header.
pub async fn is_folder(client: &Client, session_id: &str, path: &str) -> Result<bool> {
    let archive = match open(client, session_id, path).await {
        Err(error) if error.status.code() == Code::NotFound => return Ok(false),
        pieces => reader(pieces?),
    };
    let first_is_folder = spawn_blocking(|| {
        let mut archive = tar::Archive::new(archive);
        let first = archive.entries()?.next().transpose()?;
        Ok(first.is_some_and(|entry| entry.header().entry_type().is_dir()))
    });
    first_is_folder.await?
}

async fn open(client: &Client, session_id: &str, path: &str) -> Result<Pieces, CallError> {
    let request =
        DownloadRequest { session_id: session_id.into(), path: path.into(), archive: true };
    let (first, rest) = client
        .call(async || {
            let mut pieces = client.workspace().download(request.clone()).await?.into_inner();
            Ok(tonic::Response::new((pieces.message().await?, pieces)))
        })
        .await?;
    Ok(stream::iter(first.map(Ok)).chain(rest).boxed())
}

fn reader(pieces: Pieces) -> impl Read + Send {
    let bytes = pieces.map_ok(|piece| piece.data);
    let bytes = bytes.map_err(|status| io::Error::other(status.message().to_owned()));
    SyncIoBridge::new(StreamReader::new(bytes))
}
