//! Puts whole results and skills into a sandbox.

use berth_api::v1::event::Kind;
use berth_machine::{Delivery, Location, Outcome};
use bytes::Bytes;
use tokio::sync::Semaphore;

use super::Job;
use crate::{fleet, skills};

/// Each file is held whole while it is sent, and a skill may have 32 MiB.
static SENDING: Semaphore = Semaphore::const_new(16);

pub async fn run(job: Job, sandbox: Location, files: Vec<Delivery>) -> Outcome {
    let mut error = None;
    for file in files {
        error = deliver(&job, &sandbox, file).await.err().or(error);
    }
    Outcome::Delivered { error }
}

async fn deliver(job: &Job, sandbox: &Location, file: Delivery) -> Result<(), String> {
    let _turn = SENDING.acquire().await;
    let (path, archive, data) = match file {
        Delivery::Result { sequence, path } => (path, false, whole_result(job, sequence).await?),
        Delivery::Skill { skill, folder } => (folder, true, skills::tar(job, &skill).await?),
    };
    let pieces = fleet::upload_pieces(&sandbox.sandbox_id, path, archive, &data);
    let uploaded = job.runtime.fleet.call(&sandbox.node, |mut client| {
        let request = job.request(futures::stream::iter(pieces.clone()));
        async move { client.upload(request).await }
    });
    uploaded.await.map(drop).map_err(|error| error.message())
}

async fn whole_result(job: &Job, sequence: i64) -> Result<Bytes, String> {
    let events = job.runtime.store.events(&job.session.id, sequence - 1, 1).await;
    match events.map_err(|error| error.to_string())?.pop().and_then(|event| event.kind) {
        Some(Kind::ToolCallFinished(finished)) => Ok(finished.whole_text.into()),
        _ => Err(format!("event {sequence} is not a result")),
    }
}
