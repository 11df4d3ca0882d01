//! Fetches a file or folder from a sandbox.

use std::{
    io::{self, Read},
    path::PathBuf,
};

use anyhow::{Context, Result};
use berth_api::v1::DownloadRequest;
use futures::{StreamExt, TryStreamExt, stream};
use tokio_util::io::{StreamReader, SyncIoBridge};
use tonic::Code;

use super::unpack::unpack;
use crate::{
    client::{CallError, Client},
    view,
};

pub async fn download(
    client: &Client,
    session_id: &str,
    path: &str,
    target: PathBuf,
) -> Result<()> {
    let archive = open(client, session_id, path).await?;
    let failure = format!("cannot copy to {}", target.display());
    let skipped = tokio::task::spawn_blocking(move || unpack(archive, &target));
    for link in skipped.await?.context(failure)? {
        view::note(format!("[left out {}, a link to nothing in the copy]", link.display()));
    }
    Ok(())
}

/// Reads no more of the path's archive than its first header.
pub async fn is_folder(client: &Client, session_id: &str, path: &str) -> Result<bool> {
    let archive = match open(client, session_id, path).await {
        Err(error) if error.status.code() == Code::NotFound => return Ok(false),
        archive => archive?,
    };
    let first_is_folder = tokio::task::spawn_blocking(|| {
        let mut archive = tar::Archive::new(archive);
        let first = archive.entries()?.next().transpose()?;
        Ok(first.is_some_and(|entry| entry.header().entry_type().is_dir()))
    });
    first_is_folder.await?
}

async fn open(
    client: &Client,
    session_id: &str,
    path: &str,
) -> Result<impl Read + Send + use<>, CallError> {
    let request =
        DownloadRequest { session_id: session_id.into(), path: path.into(), archive: true };
    let (first, rest) = client
        .call(async || {
            let mut pieces = client.workspace().download(request.clone()).await?.into_inner();
            Ok(tonic::Response::new((pieces.message().await?, pieces)))
        })
        .await?;
    let pieces = stream::iter(first.map(Ok)).chain(rest).map_ok(|piece| piece.data);
    let pieces = pieces.map_err(|status| io::Error::other(status.message().to_owned()));
    Ok(SyncIoBridge::new(StreamReader::new(pieces)))
}
