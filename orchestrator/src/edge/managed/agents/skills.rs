//! An agent's `skills`. Berth's built-in skills stand where Anthropic's do.

use berth_api::v1::{Agent, GetSkillRequest, SkillReference};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::edge::managed::extract::Call;
use crate::edge::managed::skills::{LATEST, parse_version};
use crate::edge::managed::{ApiError, Result, fields};
use crate::service::skills;

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Params {
    r#type: Source,
    skill_id: String,
    version: Option<String>,
}

#[derive(Clone, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Source {
    Anthropic,
    Custom,
}

pub async fn resolve(call: &Call, params: Vec<Params>) -> Result<Vec<SkillReference>> {
    if params.len() > skills::MAX_SKILLS {
        let problem =
            format!("has {} entries, and the limit is {}", params.len(), skills::MAX_SKILLS);
        return Err(ApiError::invalid("skills", problem));
    }
    let mut references = Vec::new();
    for (index, Params { r#type, skill_id, version }) in params.into_iter().enumerate() {
        if r#type == Source::Anthropic && !skills::is_built_in(&skill_id) {
            return Err(ApiError::unsupported(format!(
                "Anthropic's skill {skill_id:?} (upload it as a custom skill)"
            )));
        }
        let field = format!("skills[{index}].");
        let version =
            parse_version(&format!("{field}version"), version.as_deref().unwrap_or(LATEST))?;
        let request = GetSkillRequest { skill_id: skill_id.clone(), version };
        let found = skills::get(&call.service, call.caller.clone(), request).await;
        found.map_err(|error| fields::rename(error, &[("", field)]))?;
        references.push(SkillReference { skill_id, version });
    }
    Ok(references)
}

pub fn render(agent: &Agent) -> Vec<Value> {
    let render = |SkillReference { skill_id, version }: &SkillReference| {
        let is_built_in = *version == 0 && skills::is_built_in(skill_id);
        json!({
            "type": if is_built_in { "anthropic" } else { "custom" },
            "skill_id": skill_id,
            "version": if *version == 0 { LATEST.into() } else { version.to_string() },
        })
    };
    agent.skills.iter().map(render).collect()
}
