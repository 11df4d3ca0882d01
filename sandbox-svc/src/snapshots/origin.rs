//! The kind of sandbox that a snapshot was taken of, and which other kinds it can be restored into.

use berth_api::sandbox::v1::Setup;
use berth_tree::{Kind, TEMPORARY_FOLDERS, is_in_volumes, is_within};
use prost::Message;

use super::error::FilesProblem;
use super::format::Item;
use crate::backend::ImageDigests;
use crate::link::{Layout, default_layout};

/// Snapshots store this message, so its tags are permanent.
#[derive(Clone, PartialEq, Message)]
pub struct Origin {
    /// The image's name. Empty for the service's default.
    #[prost(string, tag = "1")]
    pub image: String,
    #[prost(message, required, tag = "2")]
    pub setup: Setup,
    #[prost(string, tag = "3")]
    pub user: String,
    #[prost(string, tag = "4")]
    pub workdir: String,
    /// The image that ran, with its setup.
    #[prost(string, tag = "5")]
    pub image_id: String,
    #[prost(message, required, tag = "6")]
    pub digests: ImageDigests,
    /// As it was when the sandbox was created, so `has_work` is about the image.
    #[prost(message, required, tag = "7")]
    pub layout: Layout,
    /// Whether its files mean the same on any image.
    #[prost(bool, tag = "8")]
    pub is_portable: bool,
}

impl Origin {
    /// Sets whether a snapshot of `items` is portable: it has the default user and work folder, and
    /// has changed none of the image's files.
    pub(super) fn for_listing(self, items: &[Item]) -> Self {
        let is_portable = |item: &Item| {
            let path = &item.entry.path;
            item.entry.kind() == Kind::Inherited
                || is_in_volumes(path)
                || TEMPORARY_FOLDERS.iter().any(|folder| is_within(path, folder.as_bytes()))
        };
        Self { is_portable: self.has_defaults() && items.iter().all(is_portable), ..self }
    }

    /// Whether it has the default user and work folder.
    pub(super) fn has_defaults(&self) -> bool {
        self.user.is_empty() && self.workdir.is_empty()
    }

    /// Whether the two were asked for in the same words.
    pub fn is_same_request(&self, other: &Self) -> bool {
        (&self.image, &self.setup, &self.user, &self.workdir)
            == (&other.image, &other.setup, &other.user, &other.workdir)
    }

    /// Fails unless a snapshot of this origin can be restored into a sandbox of the other.
    pub fn check_fits(&self, sandbox: &Self) -> Result<(), FilesProblem> {
        let differences = [
            ("image", !self.digests.is_same(&sandbox.digests)),
            ("setup", self.setup != sandbox.setup),
            ("user", self.user != sandbox.user),
            ("workdir", self.workdir != sandbox.workdir),
        ];
        match differences.into_iter().find(|(_, differs)| *differs) {
            Some((field, _)) if !self.is_portable => Err(FilesProblem::OtherOrigin(field)),
            _ => Ok(()),
        }
    }
}

/// The layout of the sandbox that a snapshot was taken of.
pub fn layout_of(origin: Option<&Origin>) -> Layout {
    origin.map_or_else(default_layout, |origin| origin.layout.clone())
}

/// Whether a new sandbox gets a snapshot's files laid over its image's, rather than exactly those
/// files. That is so if it is another kind of sandbox, whose own files the snapshot never saw.
pub fn is_laid_over(snapshot: Option<&Origin>, sandbox: &Origin) -> bool {
    match snapshot {
        Some(origin) => origin.is_portable && !origin.is_same_request(sandbox),
        None => !sandbox.has_defaults(),
    }
}
