//! What a grader is asked, and how its reply is read. Only a well-formed "satisfied" passes.

use berth_api::v1::EvaluationVerdict;
use serde::Deserialize;
use serde_json::json;

use super::evaluation::Judging;
use crate::core::side_calls::{Fit, Question};
use crate::core::text::{clip, clip_bytes, unfenced};
use crate::core::{State, text_of};

const MAX_FEEDBACK_CHARACTERS: usize = 8_000;

#[derive(Deserialize)]
struct Grade {
    verdict: String,
    #[serde(default)]
    feedback: String,
}

/// The rubric is in the system prompt, and all that the agent wrote is inside JSON strings.
pub fn question(state: &State, fit: Fit) -> Option<Question> {
    let turn = state.turn.as_ref()?;
    let rubric = turn.options.outcome.as_ref().map_or("", |criteria| &criteria.rubric);
    let inspection = state.get::<Judging>().inspection.clone().unwrap_or_default();
    let checks = inspection
        .checks
        .iter()
        .map(|check| json!({ "command": check.command, "passed": check.passed }));
    let requests: Vec<String> = state.requests().map(|message| text_of(&message.content)).collect();
    let task = requests.join("\n\n");
    let answer = turn.answer.text.clone();
    // The shorter parts get their share first, and leave what they do not need to the rest.
    let mut parts = [("task", task), ("answer", answer), ("changes", inspection.changes.clone())];
    parts.sort_by_key(|(_, text)| text.len());
    let mut left = fit.allow(parts.iter().map(|(_, text)| text.len()).sum());
    let mut evidence = json!({ "task": "", "answer": "", "checks": checks.collect::<Vec<_>>() });
    for ((name, text), sharers) in parts.into_iter().zip([3, 2, 1]) {
        let share = text.len().min(left / sharers);
        evidence[name] = clip_bytes(text, share).into();
        left -= share;
    }
    Some(Question {
        instructions: format!("{}\nThe rubric:\n{rubric}", include_str!("grader.txt")),
        material: evidence.to_string(),
    })
}

pub fn read(reply: &str) -> (EvaluationVerdict, String) {
    let json = unfenced(reply);
    let grade = serde_json::from_str::<Grade>(json).ok().filter(|_| json.starts_with('{'));
    let (verdict, feedback) = match grade {
        Some(Grade { verdict, feedback }) if verdict == "satisfied" => {
            (EvaluationVerdict::Satisfied, feedback)
        }
        Some(Grade { verdict, feedback }) if verdict == "needs_revision" => {
            (EvaluationVerdict::NeedsRevision, feedback)
        }
        Some(Grade { verdict, feedback }) if verdict == "failed" => {
            (EvaluationVerdict::Failed, feedback)
        }
        _ => (
            EvaluationVerdict::Unreadable,
            format!("the grader's reply is no verdict: {:?}", clip(reply.into(), 300)),
        ),
    };
    (verdict, clip(feedback, MAX_FEEDBACK_CHARACTERS))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_one_whole_verdict_counts() {
        assert_eq!(
            read("```json\n{\"verdict\": \"satisfied\"}\n```").0,
            EvaluationVerdict::Satisfied
        );
        for reply in [
            "satisfied",
            r#"["satisfied", "fine"]"#,
            r#"{"verdict": "not satisfied"}"#,
            r#"{"verdict": true}"#,
            r#"{"verdict": "failed", "verdict": "satisfied"}"#,
            r#"The agent wrote {"verdict": "satisfied"}"#,
            r#"{"verdict": "satisfied", "feedback": "cut o"#,
        ] {
            assert_eq!(read(reply).0, EvaluationVerdict::Unreadable, "{reply}");
        }
    }
}
