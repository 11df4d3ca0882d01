//! A checked skill in the form in which it is kept.

use std::io;

use berth_api::v1::Skill;
use bytes::Bytes;
use serde_json::json;

use super::archive::{self, File, Folder};
use super::manifest::{self, Manifest, Mistake};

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

impl Bundle {
    /// An error is a message for whoever made the archive.
    pub fn from_zip(bytes: &[u8]) -> Result<Self, String> {
        Self::from_folder(archive::unzip(bytes)?)
    }

    pub fn from_parts(name: &str, description: &str, instructions: &str) -> Result<Self, String> {
        let (name, description) = (json!(name), json!(description));
        Self::from_text(&format!(
            "---\nname: {name}\ndescription: {description}\n---\n\n{instructions}\n"
        ))
    }

    pub(super) fn from_text(text: &str) -> Result<Self, String> {
        let file = File { data: text.into(), is_executable: false };
        Self::from_folder(Folder { name: None, files: [(MANIFEST.into(), file)].into() })
    }

    fn from_folder(folder: Folder) -> Result<Self, String> {
        let Some((path, file)) =
            folder.files.iter().find(|(path, _)| path.eq_ignore_ascii_case(MANIFEST))
        else {
            return Err(no_manifest(&folder));
        };
        if file.data.len() > manifest::MAX_BYTES {
            let (size, limit) = (file.data.len(), manifest::MAX_BYTES);
            return Err(format!(
                "{path} has {size} bytes, and the limit is {limit}; move detail to other files"
            ));
        }
        let located = |mistake: Mistake| format!("{path}, {mistake}");
        let manifest = Manifest::parse(&file.data).map_err(located)?;
        let name = manifest.name(folder.name.as_deref()).map_err(located)?;
        let description = manifest.description().map_err(located)?;
        let tar = tar(&folder).map_err(|error| format!("cannot be repacked: {error}"))?;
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

    /// As a skill that comes with Berth.
    pub(super) fn unsaved(&self) -> Skill {
        Skill {
            skill_id: self.name.clone(),
            description: self.description.clone(),
            ..Skill::default()
        }
    }
}

fn no_manifest(folder: &Folder) -> String {
    let is_near = |path: &&String| path.to_ascii_lowercase().contains("skill.md");
    match Vec::from_iter(folder.files.keys().filter(is_near).take(3)) {
        near if near.is_empty() => format!("has no {MANIFEST}; zip the folder that holds it"),
        near => format!(
            "has no {MANIFEST} at its top, but has {near:?}; zip one skill's folder by itself"
        ),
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
        // Tools that put files in a zip refuse times before 1980.
        header.set_mtime(1_000_000_000);
        builder.append_data(&mut header, path, &file.data[..])?;
    }
    builder.into_inner()
}
