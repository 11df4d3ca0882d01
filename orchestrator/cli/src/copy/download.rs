//! Downloads a file or folder from a sandbox as a tar archive. An interrupted download changes
//! nothing at the destination.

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

type Chunks = BoxStream<'static, Result<DownloadResponse, Status>>;

pub async fn download(
    client: &Client,
    session_id: &str,
    path: &str,
    target: PathBuf,
) -> Result<()> {
    let mut chunks = open(client, session_id, path).await?;
    // Ctrl-C fails the download like any other error, so that its staging folder is removed.
    let stop = CancellationToken::new();
    let stopped = stop.clone();
    let (incomplete, mut why_incomplete) = oneshot::channel();
    let archive = reader(Box::pin(async_stream::try_stream! {
        while let Some(chunk) = stopped.run_until_cancelled(chunks.next()).await
            .ok_or_else(|| Status::cancelled("interrupted"))?
        {
            // This error follows a complete archive of all the other files.
            if let Some(error) = chunk.as_ref().err().filter(|error| is_incomplete(error)) {
                let _ = incomplete.send(error.message().to_owned());
                break;
            }
            let chunk = chunk?;
            for warning in &chunk.warnings {
                view::note(format!("[{warning}]"));
            }
            yield chunk;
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
        chunks => reader(chunks?),
    };
    let first_is_folder = spawn_blocking(|| {
        let mut archive = tar::Archive::new(archive);
        let first = archive.entries()?.next().transpose()?;
        Ok(first.is_some_and(|entry| entry.header().entry_type().is_dir()))
    });
    first_is_folder.await?
}

async fn open(client: &Client, session_id: &str, path: &str) -> Result<Chunks, CallError> {
    let request =
        DownloadRequest { session_id: session_id.into(), path: path.into(), archive: true };
    let (first, rest) = client
        .call(async || {
            let mut chunks = client.workspace().download(request.clone()).await?.into_inner();
            Ok(tonic::Response::new((chunks.message().await?, chunks)))
        })
        .await?;
    Ok(stream::iter(first.map(Ok)).chain(rest).boxed())
}

fn reader(chunks: Chunks) -> impl Read + Send {
    let bytes = chunks.map_ok(|chunk| chunk.data);
    let bytes = bytes.map_err(|status| io::Error::other(status.message().to_owned()));
    SyncIoBridge::new(StreamReader::new(bytes))
}
