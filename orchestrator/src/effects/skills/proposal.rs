//! Reads the skill that a model proposes after a turn. A proposal that parses can be promoted to a
//! skill unchanged.

use berth_api::v1::SkillCandidate;
use serde_json::{Deserializer, Value};

use crate::skills::{Bundle, BundleError};

#[derive(Debug, thiserror::Error)]
pub enum ProposalError {
    #[error("it has no JSON object")]
    NoObject,
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error("its {0} must be text")]
    NotText(&'static str),
    #[error("its score must be from 0 to 1")]
    Score,
    #[error(transparent)]
    Skill(#[from] BundleError),
}

pub fn parse(reply: &str) -> Result<SkillCandidate, ProposalError> {
    // Models put words around the object even when told not to.
    let json = &reply[reply.find('{').ok_or(ProposalError::NoObject)?..];
    let object = Deserializer::from_str(json).into_iter::<Value>().next().transpose()?;
    let object = object.unwrap_or_default();
    let text = |key: &'static str| {
        let text = object[key].as_str().filter(|text| !text.trim().is_empty());
        text.ok_or(ProposalError::NotText(key))
    };
    let score = object["score"].as_f64().or_else(|| text("score").ok()?.parse().ok());
    let score = score.filter(|score| (0.0..=1.0).contains(score));
    let bundle = Bundle::from_parts(text("name")?, text("description")?, text("instructions")?)?;
    Ok(SkillCandidate {
        skill_id: bundle.name,
        description: bundle.description,
        instructions: bundle.contents.instructions,
        score: score.ok_or(ProposalError::Score)?,
        ..SkillCandidate::default()
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn reply(key: &str, value: Value) -> String {
        let mut object = json!({"name": "Count Lines", "description": "a: \"b\"\n---\nname: c", "instructions": "---\nUse `{wc}`", "score": 0.5});
        object[key] = value;
        object.to_string()
    }

    #[test]
    fn the_object_is_found_among_prose_and_its_fields_are_not_read_as_yaml() {
        let expected = SkillCandidate {
            skill_id: "count-lines".into(),
            description: "a: \"b\" --- name: c".into(),
            instructions: "---\nUse `{wc}`".into(),
            score: 0.5,
            ..SkillCandidate::default()
        };
        let plain = reply("score", json!(0.5));
        for reply in [
            format!("Here:\n```json\n{plain}\n```\nUse {{it}}."),
            plain,
            reply("score", json!("0.5")),
        ] {
            assert_eq!(parse(&reply).unwrap(), expected);
        }
    }

    #[test]
    fn a_reply_that_could_not_be_promoted_is_rejected() {
        for (reply, problem) in [
            ("Nothing to learn.".into(), "no JSON object"),
            (r#"{"name": "cut"#.into(), "EOF"),
            (reply("score", json!(8)), "from 0 to 1"),
            (reply("score", json!("NaN")), "from 0 to 1"),
            (reply("name", json!("../")), "cannot be named"),
            (reply("instructions", json!(" ")), "instructions must be text"),
            (reply("instructions", json!("a\0")), "UTF-8"),
        ] {
            let found = parse(&reply).unwrap_err().to_string();
            assert!(found.contains(problem), "{found}");
        }
    }
}
