//! The memory stores that a new session mounts.

use berth_api::v1::MemoryStoreMount;
use berth_machine::features::memory_stores::ROOT;

use super::{check_length, find};
use crate::ids::Tenant;
use crate::secrets::Mask;
use crate::service::checks::{self, Checked};
use crate::service::error::invalid;
use crate::service::{Result, Service};
use crate::store::memory_stores::Refusal;

const MAX_MOUNTS: usize = 8;
const MAX_INSTRUCTION_CHARACTERS: usize = 4_096;
/// Leaves room for a number in a file name of 255 bytes.
const MAX_SLUG_BYTES: usize = 250;

pub fn check(mounts: &[MemoryStoreMount]) -> Checked {
    checks::each("memory_stores", mounts, MAX_MOUNTS, |field, mount| {
        let id_field = format!("{field}.memory_store_id");
        let id = checks::id(&id_field, &mount.memory_store_id)?;
        if mounts.iter().filter(|other| other.memory_store_id == *id).count() > 1 {
            return Err(invalid(id_field, format!("{:?} is listed twice", &*id)));
        }
        let field = format!("{field}.instructions");
        check_length(&field, &mount.instructions, MAX_INSTRUCTION_CHARACTERS)
    })
}

/// Fills in each store's name and description, and gives it a folder of its own.
pub async fn resolve(
    service: &Service,
    tenant: &Tenant,
    requested: &[MemoryStoreMount],
    mask: &Mask,
) -> Result<Vec<MemoryStoreMount>> {
    let mut mounts: Vec<MemoryStoreMount> = Vec::new();
    for mut mount in requested.iter().cloned() {
        let found = find(service, tenant, &mount.memory_store_id).await?;
        if found.is_archived() {
            return Err(Refusal::Archived(mount.memory_store_id).into());
        }
        mount.display_name = found.store.display_name;
        mount.description = found.store.description;
        for text in [&mut mount.display_name, &mut mount.description, &mut mount.instructions] {
            mask.text(text);
        }
        let folder = format!("{ROOT}/{}", slug(&mount.display_name));
        mount.path = folder.clone();
        for number in 2.. {
            if mounts.iter().all(|other| other.path != mount.path) {
                break;
            }
            mount.path = format!("{folder}-{number}");
        }
        mounts.push(mount);
    }
    Ok(mounts)
}

/// Each store's id, and whether it is read-only. A request for an existing session must match these.
pub fn access(mounts: &[MemoryStoreMount]) -> Vec<(&str, bool)> {
    mounts.iter().map(|mount| (mount.memory_store_id.as_str(), mount.read_only)).collect()
}

fn slug(name: &str) -> String {
    let words = name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let mut slug = Vec::from_iter(words).join("-").to_ascii_lowercase();
    slug.truncate(MAX_SLUG_BYTES);
    if slug.is_empty() { "store".into() } else { slug }
}
