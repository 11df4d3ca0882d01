//! The skills that a tenant has: its own, and those that come with Berth unless it replaced them.

use std::sync::LazyLock;

use berth_api::v1::Skill;
use bytes::Bytes;

use super::{Bundle, Contents};
use crate::ids::Tenant;
use crate::store::{Result, Store};

static BUILT_IN: LazyLock<[Bundle; 3]> = LazyLock::new(|| {
    [
        include_str!("built_in/code-analysis.md"),
        include_str!("built_in/summarise.md"),
        include_str!("built_in/web-search.md"),
    ]
    .map(|text| Bundle::from_text(text).expect("the built-in skills are well formed"))
});

pub fn built_in(name: &str) -> Option<&'static Bundle> {
    BUILT_IN.iter().find(|bundle| bundle.name == name)
}

/// Version 0 means the latest.
pub async fn find(
    store: &Store,
    tenant: &Tenant,
    name: &str,
    version: i32,
) -> Result<Option<Skill>> {
    let saved = store.skill(tenant, name, version).await?;
    Ok(saved.or_else(|| built_in(name).filter(|_| version == 0).map(Bundle::unsaved)))
}

/// At least `count` skills, if there are as many: the built-in names first, then the rest.
pub async fn list(store: &Store, tenant: &Tenant, after: &str, count: usize) -> Result<Vec<Skill>> {
    let (mut skills, is_at_front) = (Vec::new(), after.is_empty() || built_in(after).is_some());
    for bundle in BUILT_IN.iter().filter(|bundle| is_at_front && *bundle.name > *after) {
        skills.extend(find(store, tenant, &bundle.name, 0).await?);
    }
    let after = if is_at_front { "" } else { after };
    let saved = store.list_skills(tenant, after, count + BUILT_IN.len()).await?;
    skills.extend(saved.into_iter().filter(|skill| built_in(&skill.skill_id).is_none()));
    Ok(skills)
}

/// `None` if the skill has been deleted.
pub async fn contents(store: &Store, tenant: &Tenant, skill: &Skill) -> Result<Option<Contents>> {
    match skill.version {
        0 => Ok(built_in(&skill.skill_id).map(|bundle| bundle.contents.clone())),
        _ => store.skill_contents(tenant, skill).await,
    }
}

/// `None` if the skill has been deleted.
pub async fn tar(store: &Store, tenant: &Tenant, skill: &Skill) -> Result<Option<Bytes>> {
    match skill.version {
        0 => Ok(built_in(&skill.skill_id).map(|bundle| bundle.tar.clone())),
        _ => store.skill_tar(tenant, skill).await,
    }
}
