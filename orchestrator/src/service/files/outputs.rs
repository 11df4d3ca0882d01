//! A session's outputs: the regular files in one folder of its sandbox.
//!
//! They are read from a snapshot, so no sandbox is started and nothing is stored twice. An output's
//! id holds its session's, and a hash of its path.

use berth_api::sandbox::v1::{CompareSnapshotsRequest, FileChange};
use berth_api::v1::File;
use berth_machine::features::resources::OUTPUTS_FOLDER;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};

use super::guess_media_type;
use crate::ids::{SessionId, SessionKey, Tenant};
use crate::service::error::invalid;
use crate::service::workspace::Present;
use crate::service::{Result, Service, Updates};
use crate::store;

/// A comparison sends no more than this.
const MAX_OUTPUT_BYTES: i64 = 4 << 30;

/// The session that an output's id names.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct OutputId(SessionId);

impl OutputId {
    pub fn parse(file_id: &str) -> Option<Self> {
        let (session, _) = file_id.strip_prefix("file_")?.split_once('_')?;
        (session.len() == 32).then(|| Self(session.into()))
    }

    /// `None` unless the tenant has that session.
    pub async fn outputs<'a>(
        &self,
        service: &'a Service,
        tenant: &Tenant,
    ) -> Result<Option<Outputs<'a>>> {
        let sessions = service.store.sessions();
        let name = match sessions.summary(&self.0).await {
            Err(store::Error::NoSession) => return Ok(None),
            summary => summary?.session_id,
        };
        match sessions.find(tenant, &name).await? {
            Some(found) if found.key.id == self.0 => {
                Outputs::capture(service, found.key).await.map(Some)
            }
            _ => Ok(None),
        }
    }
}

/// A session's outputs at one moment.
pub struct Outputs<'a> {
    service: &'a Service,
    session: SessionKey,
    present: Present,
}

impl<'a> Outputs<'a> {
    pub async fn capture(service: &'a Service, session: SessionKey) -> Result<Self> {
        let present = Present::of(service, &session).await?;
        Ok(Self { service, session, present })
    }

    /// The first `limit` that are wanted, by name.
    pub async fn list(&self, is_wanted: impl Fn(&File) -> bool, limit: usize) -> Result<Vec<File>> {
        let request = CompareSnapshotsRequest { names_only: true, ..everything() };
        let mut responses = self.present.compare(self.service, &self.session, request).await?;
        let mut files = Vec::new();
        while files.len() < limit
            && let Some(response) = responses.try_next().await?
        {
            files.extend(response.change.and_then(|it| self.describe(it)).filter(&is_wanted));
        }
        Ok(files)
    }

    pub async fn read(&self, file: &File) -> Result<Updates<Bytes>> {
        if file.size_bytes > MAX_OUTPUT_BYTES {
            let problem = "names an output of over 4 GiB; download it from the session's workspace";
            return Err(invalid("file_id", problem).into());
        }
        let request = CompareSnapshotsRequest { file: file.filename.clone(), ..everything() };
        let responses = self.present.compare(self.service, &self.session, request).await?;
        let data = responses.map_ok(|response| response.data);
        Ok(data.try_filter(|data| std::future::ready(!data.is_empty())).boxed())
    }

    /// `None` for a link, or a name that is not UTF-8.
    fn describe(&self, change: FileChange) -> Option<File> {
        // An older sandbox service ignores `root` and lists the work folder, with no times.
        let create_time = Some(change.modify_time?);
        if change.link || !change.exact_path.is_empty() {
            return None;
        }
        let hash = blake3::hash(change.path.as_bytes()).to_hex();
        Some(File {
            file_id: format!("file_{}_{}", self.session.id, &hash[..24]),
            media_type: guess_media_type(&change.path),
            filename: change.path,
            size_bytes: change.size_bytes,
            create_time,
            session_id: self.session.name.to_string(),
            ..Default::default()
        })
    }
}

/// Compared with nothing, every file is new.
fn everything() -> CompareSnapshotsRequest {
    CompareSnapshotsRequest {
        root: OUTPUTS_FOLDER.into(),
        include_ignored: true,
        tool_names: vec![".git".into(), "__pycache__".into()],
        ..Default::default()
    }
}
