//! Keeps what a model distilled from a turn, for a person to review.

use berth_api::v1::{SkillCandidate, SkillCandidateState};
use berth_machine::Outcome;
use serde_json::{Deserializer, Value};

use super::{Bundle, patiently};
use crate::clock;
use crate::runtime::Job;

pub async fn propose(job: Job, candidate_id: String, reply: String) -> Outcome {
    let keep = async {
        let candidate = SkillCandidate {
            candidate_id,
            session_id: job.session.name.to_string(),
            state: SkillCandidateState::Pending.into(),
            create_time: Some(clock::now().into()),
            ..parse(&reply)
                .map_err(|problem| format!("the model's reply is not a skill: {problem}"))?
        };
        let store = &job.runtime.store;
        patiently(&job, || store.add_candidate(&job.session, candidate.clone())).await?;
        Ok(candidate.candidate_id)
    };
    Outcome::SkillProposed(keep.await)
}

/// What passes here can be promoted as it is.
fn parse(reply: &str) -> Result<SkillCandidate, String> {
    // Models put words around the object even when told not to.
    let json = &reply[reply.find('{').ok_or("it has no JSON object")?..];
    let object = Deserializer::from_str(json).into_iter::<Value>().next().transpose();
    let object = object.map_err(|error| error.to_string())?.unwrap_or_default();
    let text = |key: &str| {
        let text = object[key].as_str().filter(|text| !text.trim().is_empty());
        text.ok_or_else(|| format!("its {key} must be text"))
    };
    let score = object["score"].as_f64().or_else(|| text("score").ok()?.parse().ok());
    let score = score.filter(|score| (0.0..=1.0).contains(score));
    let bundle = Bundle::from_parts(text("name")?, text("description")?, text("instructions")?)?;
    Ok(SkillCandidate {
        skill_id: bundle.name,
        description: bundle.description,
        instructions: bundle.contents.instructions,
        score: score.ok_or("its score must be from 0 to 1")?,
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
    fn a_reply_is_read_among_other_words_and_its_text_stays_text() {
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
    fn a_reply_that_could_not_be_promoted_is_no_candidate() {
        for (reply, problem) in [
            ("Nothing to learn.".into(), "no JSON object"),
            (r#"{"name": "cut"#.into(), "EOF"),
            (reply("score", json!(8)), "from 0 to 1"),
            (reply("score", json!("NaN")), "from 0 to 1"),
            (reply("name", json!("../")), "cannot be named"),
            (reply("instructions", json!(" ")), "instructions must be text"),
            (reply("instructions", json!("a\0")), "UTF-8"),
        ] {
            let found = parse(&reply).unwrap_err();
            assert!(found.contains(problem), "{found}");
        }
    }
}
