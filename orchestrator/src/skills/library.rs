//! The skills that a tenant has: its own, and the built-in ones that it has not replaced. A
//! built-in skill has version 0.

use std::sync::LazyLock;

use berth_api::v1::{Skill, SkillSource};
use bytes::Bytes;

use super::{Bundle, Contents};
use crate::ids::Tenant;
use crate::store::{self, NewSkill, Result, SkillContents};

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

#[derive(Clone)]
pub struct Library {
    saved: store::Skills,
}

/// The skill with this name was pinned to a session and then deleted.
#[derive(Debug, thiserror::Error)]
#[error("the skill {0} has been deleted since this session was created")]
pub struct SkillDeleted(pub String);

impl Library {
    pub fn new(saved: &store::Skills) -> Self {
        Self { saved: saved.clone() }
    }

    /// Asking for version 0 gives the latest.
    pub async fn find(&self, tenant: &Tenant, name: &str, version: i32) -> Result<Option<Skill>> {
        match self.saved.get(tenant, name, version).await? {
            None if version == 0 => Ok(built_in(name).map(Bundle::as_built_in)),
            saved => Ok(saved),
        }
    }

    /// At least `count` skills after the name `after`, if there are that many. The built-in names
    /// come first.
    pub async fn list(
        &self,
        tenant: &Tenant,
        after: &str,
        count: usize,
        source: SkillSource,
    ) -> Result<Vec<Skill>> {
        let mut skills = Vec::new();
        let mut after = after;
        if after.is_empty() || built_in(after).is_some() {
            for bundle in BUILT_IN.iter().filter(|bundle| *bundle.name > *after) {
                skills.extend(self.find(tenant, &bundle.name, 0).await?);
            }
            after = "";
        }
        match source {
            SkillSource::BuiltIn => {
                skills.retain(|skill| skill.version == 0);
                return Ok(skills);
            }
            SkillSource::Saved => skills.retain(|skill| skill.version != 0),
            SkillSource::Unspecified => {}
        }
        let saved = self.saved.list(tenant, after, count + BUILT_IN.len()).await?;
        skills.extend(saved.into_iter().filter(|skill| built_in(&skill.skill_id).is_none()));
        Ok(skills)
    }

    /// `None` if the skill has been deleted.
    pub async fn contents(&self, tenant: &Tenant, skill: &Skill) -> Result<Option<Contents>> {
        if skill.version == 0 {
            return Ok(built_in(&skill.skill_id).map(|bundle| bundle.contents.clone()));
        }
        let saved = self.saved.contents(tenant, skill).await?;
        Ok(saved.map(|SkillContents { instructions, files }| Contents { instructions, files }))
    }

    /// The skill's files, with paths relative to its folder. `None` if it has been deleted.
    pub async fn tar(&self, tenant: &Tenant, skill: &Skill) -> Result<Option<Bytes>> {
        if skill.version == 0 {
            return Ok(built_in(&skill.skill_id).map(|bundle| bundle.tar.clone()));
        }
        self.saved.tar(tenant, skill).await
    }
}

impl From<Bundle> for NewSkill {
    fn from(Bundle { name, description, contents, tar, digest }: Bundle) -> Self {
        let contents = SkillContents { instructions: contents.instructions, files: contents.files };
        Self {
            id: name.clone(),
            display_name: String::new(),
            name,
            description,
            contents,
            tar,
            digest,
        }
    }
}
