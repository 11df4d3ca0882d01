//! Reads the stored files that a request's events name. A small request can name many large files,
//! and all of them are held in memory, so their total is limited.

use berth_api::v1::File;
use bytes::Bytes;

use crate::edge::managed::extract::Call;
use crate::edge::managed::{ApiError, Result};
use crate::service::files;

const MAX_FILES: usize = 1_000;
const MAX_BYTES: usize = 64 << 20;

pub struct StoredFiles<'a> {
    pub call: &'a Call,
    count: usize,
    bytes: usize,
}

impl<'a> StoredFiles<'a> {
    pub fn new(call: &'a Call) -> Self {
        Self { call, count: 0, bytes: 0 }
    }

    pub async fn read(&mut self, field: &str, file_id: &str) -> Result<(File, Bytes)> {
        let Call { service, caller } = self.call;
        let (file, data) = files::read(service, caller.clone(), file_id).await?;
        self.count += 1;
        self.bytes += data.len();
        if self.count > MAX_FILES || self.bytes > MAX_BYTES {
            let problem = format!(
                "is over the limit of {MAX_FILES} stored files or {} MiB in one request; add files to the session as resources",
                MAX_BYTES >> 20
            );
            return Err(ApiError::invalid(field, problem));
        }
        Ok((file, data))
    }
}
