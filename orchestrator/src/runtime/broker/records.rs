//! Writes the record of requests in batches, so that no request waits for the disk.
//!
//! A request is recorded twice: by this replica as it hands out the secrets, and from its outcome,
//! which the node repeats until it is stored. So the crash of either leaves a record.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use berth_api::sandbox::v1::{ProxiedRequest, RequestOutcome};
use berth_api::v1::NetworkRequest;
use tokio::sync::{mpsc, oneshot};
use tokio::time::sleep;

use super::subjects::Subject;
use crate::secrets::{self, SecretLoader};
use crate::store::{self, NetworkRequests, RequestRecord};

const MAX_QUEUED: usize = 4_096;
const MAX_BATCH: usize = 512;
/// Long enough for most requests to end, so that their two records become one row.
const BATCH_DELAY: Duration = Duration::from_millis(20);
const RETRY_DELAY: Duration = Duration::from_millis(250);
const MAX_TEXT_BYTES: usize = 1_024;

pub struct Records(mpsc::Sender<Entry>);

struct Entry {
    subject: Arc<Subject>,
    request: ProxiedRequest,
    outcome: RequestOutcome,
    /// Set if the request has ended. It is closed once the entry is stored.
    stored: Option<oneshot::Sender<()>>,
}

impl Records {
    /// Also returns the task that does the writing.
    pub fn new(
        store: &NetworkRequests,
        secrets: &SecretLoader,
    ) -> (Self, impl Future<Output = ()>) {
        let (sender, mut queue) = mpsc::channel(MAX_QUEUED);
        let writer = async move {
            let mut batch = Vec::new();
            while queue.recv_many(&mut batch, MAX_BATCH).await > 0 {
                if batch.len() < MAX_BATCH {
                    sleep(BATCH_DELAY).await;
                    let more = std::iter::from_fn(|| queue.try_recv().ok());
                    batch.extend(more.take(MAX_BATCH));
                }
                write(store, secrets, std::mem::take(&mut batch)).await;
            }
        };
        (Self(sender), writer)
    }

    /// Waits only while the queue is full.
    pub async fn begin(&self, subject: Arc<Subject>, request: ProxiedRequest, names: Vec<String>) {
        let outcome = RequestOutcome { secret_names: names, ..Default::default() };
        drop(self.0.send(Entry { subject, request, outcome, stored: None }).await);
    }

    /// Returns once the record is stored.
    pub async fn end(
        &self,
        subject: Arc<Subject>,
        request: ProxiedRequest,
        outcome: RequestOutcome,
    ) {
        let (stored, is_stored) = oneshot::channel();
        drop(self.0.send(Entry { subject, request, outcome, stored: Some(stored) }).await);
        drop(is_stored.await);
    }
}

async fn write(store: &NetworkRequests, secrets: &SecretLoader, batch: Vec<Entry>) {
    let mut by_session = HashMap::<_, Vec<_>>::new();
    for entry in batch {
        by_session.entry(entry.subject.session.id.clone()).or_default().push(entry);
    }
    for entries in by_session.into_values() {
        while let Err(error) = write_session(store, secrets, &entries).await {
            if matches!(error, secrets::Error::Store(store::Error::NoSession)) {
                break;
            }
            tracing::warn!(%error, "cannot record a session's network requests");
            if !error.is_outage() {
                break;
            }
            sleep(RETRY_DELAY).await;
        }
    }
}

async fn write_session(
    store: &NetworkRequests,
    secrets: &SecretLoader,
    entries: &[Entry],
) -> Result<(), secrets::Error> {
    let Some(Entry { subject, .. }) = entries.first() else { return Ok(()) };
    // A path may hold a secret that the sandbox has as a variable.
    let mask = match secrets.load(&subject.session, &subject.sources).await {
        Ok(secrets) => Some(secrets.mask),
        Err(secrets::Error::Unreadable { .. }) => None,
        Err(error) => return Err(error),
    };
    let shown = |text: &str| {
        let Some(mask) = &mask else { return "(cannot be masked)".into() };
        let mut text = text.to_owned();
        mask.text(&mut text);
        text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES));
        text
    };
    let mut records = hashlink::LinkedHashMap::new();
    for Entry { request, outcome, stored, .. } in entries {
        if stored.is_none() && records.contains_key(&request.request_id) {
            continue;
        }
        let record = RequestRecord {
            request_id: request.request_id.clone(),
            request: NetworkRequest {
                time: request.time,
                host: shown(&request.host),
                port: request.port,
                method: shown(&request.method),
                path: shown(&request.path),
                status: outcome.status,
                secret_names: outcome.secret_names.clone(),
                refusal: shown(&outcome.refusal),
            },
            has_ended: stored.is_some(),
        };
        records.replace(&request.request_id, record);
    }
    let records = records.into_iter().map(|(_, record)| record).collect();
    let is_full = store.save(&subject.session.id, records).await?;
    for entry in entries {
        entry.subject.is_full.store(is_full, Ordering::Relaxed);
    }
    Ok(())
}
