//! The stored record of a sandbox. These messages are on disk, so their tags must never change.

use std::collections::BTreeMap;
use std::time::SystemTime;

use berth_api::sandbox::v1::{self as pb, BootCause, SandboxState};
use prost::Message;
use prost_types::Timestamp;

use crate::backend::ImageId;

/// A sandbox's configuration, checked and with its defaults filled in. It holds no secret.
#[derive(Clone, PartialEq, Message)]
pub struct Spec {
    #[prost(string, tag = "1")]
    pub image: String,
    #[prost(message, required, tag = "2")]
    pub setup: pb::Setup,
    #[prost(message, required, tag = "3")]
    pub resources: pb::Resources,
    #[prost(message, required, tag = "4")]
    pub network: pb::Network,
    #[prost(btree_map = "string, string", tag = "5")]
    pub variables: BTreeMap<String, String>,
}

impl Spec {
    pub fn memory(&self) -> u64 {
        self.resources.memory_bytes.unsigned_abs()
    }
}

#[derive(Clone, PartialEq, Message)]
pub struct Record {
    #[prost(string, tag = "1")]
    pub tenant: String,
    #[prost(string, tag = "2")]
    pub sandbox_id: String,
    #[prost(message, required, tag = "3")]
    pub spec: Spec,
    /// The image that the spec resolved to at creation, so that moving the tag does not affect the
    /// sandbox.
    #[prost(string, tag = "4")]
    pub image_id: String,
    #[prost(btree_map = "string, string", tag = "5")]
    pub labels: BTreeMap<String, String>,
    #[prost(message, required, tag = "6")]
    pub create_time: Timestamp,
    #[prost(message, optional, tag = "7")]
    pub lifetime_end: Option<Timestamp>,
    /// Empty while the sandbox is parked.
    #[prost(string, tag = "8")]
    pub boot_id: String,
    #[prost(enumeration = "BootCause", tag = "9")]
    pub boot_cause: i32,
    #[prost(message, optional, tag = "10")]
    pub quarantine_end: Option<Timestamp>,
    /// Each holder's highest epoch, least recently raised first.
    #[prost(message, repeated, tag = "11")]
    pub leases: Vec<pb::Lease>,
    /// The snapshot that is being restored. No call reaches the guest until the restore ends.
    #[prost(string, optional, tag = "12")]
    pub restoring: Option<String>,
    /// The sandbox that this one is a fork of.
    #[prost(string, optional, tag = "13")]
    pub forked_from: Option<String>,
    /// Its files were found missing, and no boot has reported that yet.
    #[prost(bool, tag = "14")]
    pub files_lost: bool,
    /// It has secrets, so each new boot waits to be sent them. Only its guest holds the values.
    #[prost(bool, tag = "15")]
    pub needs_secrets: bool,
}

impl Record {
    pub fn image(&self) -> ImageId {
        self.image_id.clone().into()
    }

    pub fn is_parked(&self) -> bool {
        self.boot_id.is_empty()
    }

    pub fn state(&self) -> SandboxState {
        match (self.is_parked(), self.quarantine_end) {
            (false, _) => SandboxState::Running,
            (true, None) => SandboxState::Parked,
            (true, Some(_)) => SandboxState::Quarantined,
        }
    }

    pub fn expiry(&self) -> Option<SystemTime> {
        let ends = [self.lifetime_end, self.quarantine_end].into_iter().flatten();
        ends.filter_map(|end| end.try_into().ok()).min()
    }

    pub fn describe(&self) -> pb::Sandbox {
        pb::Sandbox {
            sandbox_id: self.sandbox_id.clone(),
            state: self.state().into(),
            image: self.spec.image.clone(),
            boot_id: self.boot_id.clone(),
            resources: Some(self.spec.resources),
            labels: self.labels.clone(),
            create_time: Some(self.create_time),
            boot_cause: self.boot_cause,
            expire_time: self.expiry().map(Timestamp::from),
        }
    }
}
