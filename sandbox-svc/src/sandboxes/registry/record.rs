//! The stored record of a sandbox. These messages are on disk, so their tags must never change.

use std::collections::BTreeMap;
use std::time::SystemTime;

use berth_api::sandbox::v1::{self as pb, BootCause, SandboxState};
use prost::Message;
use prost_types::Timestamp;

use crate::backend::ImageId;
use crate::link::{Layout, default_layout};
use crate::snapshots::PRIVATE;

/// Of each kind.
const MAX_CHECKPOINTS: usize = 4;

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
    /// This and `workdir` are empty for the defaults.
    #[prost(string, tag = "6")]
    pub user: String,
    #[prost(string, tag = "7")]
    pub workdir: String,
    #[prost(message, optional, tag = "8")]
    pub broker: Option<pb::Broker>,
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
    /// As its first guest reported it. Unset if an older release created it.
    #[prost(message, optional, tag = "16")]
    pub layout: Option<Layout>,
    /// The snapshots that a new container can get its layer from, newest first.
    #[prost(message, repeated, tag = "17")]
    pub checkpoints: Vec<Checkpoint>,
    /// No container holds the layer. The next gets it from `restoring`, or else from `checkpoints`.
    #[prost(bool, tag = "18")]
    pub layer_pending: bool,
    /// The layer was lost with its container, before the latest boot or the next.
    #[prost(bool, tag = "19")]
    pub container_lost: bool,
    /// `restoring` is the snapshot that it was created from.
    #[prost(bool, tag = "20")]
    pub is_new: bool,
    /// Its layer was restored onto another build of its setup than the one that it was saved on.
    #[prost(bool, tag = "21")]
    pub setup_rebuilt: bool,
    /// When the layer was last saved or restored.
    #[prost(message, optional, tag = "22")]
    pub layer_time: Option<Timestamp>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Checkpoint {
    #[prost(string, tag = "1")]
    pub snapshot_id: String,
    /// It has a lifetime, as a fork's snapshot does.
    #[prost(bool, tag = "2")]
    pub is_temporary: bool,
}

impl Record {
    /// Clients delete snapshots, so a few are remembered. Temporary ones never displace the others.
    pub fn add_checkpoint(&mut self, snapshot: &pb::Snapshot) {
        let is_temporary = snapshot.expire_time.is_some();
        let snapshot_id = snapshot.snapshot_id.clone();
        self.layer_time = Some(SystemTime::now().into());
        self.checkpoints.retain(|known| known.snapshot_id != snapshot_id);
        self.checkpoints.insert(0, Checkpoint { snapshot_id, is_temporary });
        let mut alike = 0;
        self.checkpoints.retain(|known| {
            alike += usize::from(known.is_temporary == is_temporary);
            known.is_temporary != is_temporary
                || alike <= MAX_CHECKPOINTS
                || known.snapshot_id.starts_with(PRIVATE)
        });
    }

    /// Whether one of its snapshots was stored, and a crash kept it from being added.
    pub fn has_missed(&self, snapshot: &pb::Snapshot) -> bool {
        let time = |it: Timestamp| (it.seconds, it.nanos);
        snapshot.create_time.map(time) > Some(time(self.layer_time.unwrap_or(self.create_time)))
    }

    /// Notes that the layer is in place.
    pub fn end_restore(&mut self, setup_rebuilt: bool) {
        self.layer_pending = false;
        self.setup_rebuilt = setup_rebuilt;
        self.layer_time = Some(SystemTime::now().into());
    }

    pub fn has_saved_layer(&self) -> bool {
        self.checkpoints.iter().any(|known| known.snapshot_id.starts_with(PRIVATE))
    }

    /// `None` for a layer with no changes. Clients' snapshots stay, in case this one is damaged.
    pub fn set_saved_layer(&mut self, saved: Option<&pb::Snapshot>) {
        self.checkpoints.retain(|known| !known.snapshot_id.starts_with(PRIVATE));
        match saved {
            Some(snapshot) => self.add_checkpoint(snapshot),
            None => self.checkpoints.clear(),
        }
        self.layer_time = Some(SystemTime::now().into());
        self.give_up_container();
    }

    /// Notes that its container holds nothing that is still wanted.
    pub fn give_up_container(&mut self) {
        self.layer_pending = true;
        self.container_lost = false;
    }

    pub fn lose_layer(&mut self) {
        self.layer_pending = true;
        // An older release kept no layer for a sandbox that it parked.
        self.container_lost = self.layout.is_some() || !self.is_parked();
    }

    pub fn layout(&self) -> Layout {
        self.layout.clone().unwrap_or_else(default_layout)
    }

    /// Whether its files are not all in place yet, so that no call may reach its guest.
    pub fn is_restoring(&self) -> bool {
        self.restoring.is_some() || self.layer_pending
    }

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
        let Layout { workdir, home, .. } = self.layout();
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
            user: self.spec.user.clone(),
            workdir,
            home,
            container_lost: self.container_lost,
            setup_rebuilt: self.setup_rebuilt,
        }
    }
}
