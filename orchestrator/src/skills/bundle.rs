//! A validated skill in the form that is stored: its metadata, and its files as a reproducible tar.

use std::io;

use berth_api::v1::{Skill, SkillFile};
use bytes::Bytes;
use serde_json::json;
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use super::archive::{self, ArchiveError, File, Folder};
use super::manifest::{self, Manifest, ManifestError};

const MANIFEST: &str = "SKILL.md";

#[derive(Clone, Debug)]
pub struct Bundle {
    pub name: String,
    pub description: String,
    pub contents: Contents,
    /// The same files always give the same bytes.
    pub tar: Bytes,
    pub digest: String,
}

#[derive(Clone, Debug)]
pub struct Contents {
    pub instructions: String,
    pub files: Vec<String>,
}

/// The messages are for whoever made the skill, and follow the name of the field that held it.
#[derive(Debug, thiserror::Error)]
pub enum BundleError {
    #[error(transparent)]
    Archive(#[from] ArchiveError),
    #[error("has no {MANIFEST}; zip the folder that holds it")]
    NoManifest,
    /// With up to three paths that look like a manifest.
    #[error("has no {MANIFEST} at its top, but has {0:?}; zip one skill's folder by itself")]
    MisplacedManifest(Vec<String>),
    #[error(
        "{path} has {size} bytes, and the limit is {}; move detail to other files",
        manifest::MAX_BYTES
    )]
    ManifestTooLarge { path: String, size: usize },
    #[error("{path}, {error}")]
    Manifest { path: String, error: ManifestError },
    #[error("cannot be repacked: {0}")]
    Repack(io::Error),
}

impl Bundle {
    pub fn from_zip(bytes: &[u8]) -> Result<Self, BundleError> {
        Self::from_folder(archive::unzip(bytes)?)
    }

    pub fn from_files(files: &[SkillFile]) -> Result<Self, BundleError> {
        Self::from_folder(archive::collect(files.iter().map(|file| (&*file.path, &*file.data)))?)
    }

    pub fn from_parts(
        name: &str,
        description: &str,
        instructions: &str,
    ) -> Result<Self, BundleError> {
        // A JSON string is a YAML string too.
        let (name, description) = (json!(name), json!(description));
        Self::from_text(&format!(
            "---\nname: {name}\ndescription: {description}\n---\n\n{instructions}\n"
        ))
    }

    pub(super) fn from_text(text: &str) -> Result<Self, BundleError> {
        let file = File { data: text.into(), is_executable: false };
        Self::from_folder(Folder { name: None, files: [(MANIFEST.into(), file)].into() })
    }

    fn from_folder(folder: Folder) -> Result<Self, BundleError> {
        let Some((path, file)) =
            folder.files.iter().find(|(path, _)| path.eq_ignore_ascii_case(MANIFEST))
        else {
            return Err(no_manifest(&folder));
        };
        if file.data.len() > manifest::MAX_BYTES {
            return Err(BundleError::ManifestTooLarge {
                path: path.clone(),
                size: file.data.len(),
            });
        }
        let located = |error| BundleError::Manifest { path: path.clone(), error };
        let manifest = Manifest::parse(&file.data).map_err(located)?;
        let name = manifest.name(folder.name.as_deref()).map_err(located)?;
        let description = manifest.description().map_err(located)?;
        let tar = tar(&folder).map_err(BundleError::Repack)?;
        Ok(Self {
            name,
            description,
            contents: Contents {
                instructions: manifest.instructions,
                files: folder.files.into_keys().collect(),
            },
            digest: blake3::hash(&tar).to_string(),
            tar: tar.into(),
        })
    }

    /// Describes it as a built-in skill, which has version 0.
    pub(super) fn as_built_in(&self) -> Skill {
        Skill {
            skill_id: self.name.clone(),
            description: self.description.clone(),
            ..Skill::default()
        }
    }
}

fn no_manifest(folder: &Folder) -> BundleError {
    let is_similar = |path: &&String| path.to_ascii_lowercase().contains("skill.md");
    let similar = Vec::from_iter(folder.files.keys().filter(is_similar).take(3).cloned());
    if similar.is_empty() {
        BundleError::NoManifest
    } else {
        BundleError::MisplacedManifest(similar)
    }
}

fn tar(folder: &Folder) -> io::Result<Vec<u8>> {
    let mut builder = tar::Builder::new(Vec::new());
    for (path, file) in &folder.files {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(tar::EntryType::Regular);
        header.set_size(file.data.len() as u64);
        header.set_mode(if file.is_executable { 0o755 } else { 0o644 });
        header.set_uid(0);
        header.set_gid(0);
        // A fixed time that is after 1980, since zip tools reject earlier ones.
        header.set_mtime(1_000_000_000);
        builder.append_data(&mut header, path, &file.data[..])?;
    }
    builder.into_inner()
}

/// Repacks a skill's tar as a zip of the folder `name`.
pub fn zip(name: &str, tar: &[u8]) -> io::Result<Vec<u8>> {
    let mut zip = ZipWriter::new(io::Cursor::new(Vec::new()));
    for entry in tar::Archive::new(tar).entries()? {
        let mut entry = entry?;
        let options = SimpleFileOptions::default().unix_permissions(entry.header().mode()?);
        zip.start_file(format!("{name}/{}", entry.path()?.display()), options)?;
        io::copy(&mut entry, &mut zip)?;
    }
    Ok(zip.finish()?.into_inner())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_description_may_hold_quotes_and_unusual_characters() {
        let description = "a \"b\": \u{fffe}\u{ffff}";
        assert_eq!(Bundle::from_parts("a", description, "").unwrap().description, description);
    }
}
