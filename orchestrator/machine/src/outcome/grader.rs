//! What a grader is asked, and how its reply is read. Only a well-formed "satisfied" satisfies.

use berth_api::v1::Verdict;
use serde::Deserialize;
use serde_json::json;

use crate::tools::clip;
use crate::{State, answer};

const MAX_FEEDBACK_CHARACTERS: usize = 8_000;

#[derive(Deserialize)]
struct Grade {
    verdict: String,
    #[serde(default)]
    feedback: String,
}

/// The rubric is in the system prompt, and all that the agent wrote is inside JSON strings.
pub fn question(state: &State, fit: impl Fn(String) -> String) -> (String, String) {
    let Some(turn) = &state.turn else { return Default::default() };
    let rubric = turn.options.outcome.as_ref().map_or("", |criteria| &criteria.rubric);
    let inspection = turn.judging.inspection.clone().unwrap_or_default();
    let checks = inspection
        .checks
        .iter()
        .map(|check| json!({ "command": check.command, "passed": check.passed }));
    let evidence = json!({
        "task": fit(state.request()),
        "answer": fit(turn.answer.text.clone()),
        "checks": checks.collect::<Vec<_>>(),
        "changes": fit(inspection.changes),
    });
    (format!("{}\nThe rubric:\n{rubric}", include_str!("grader.txt")), evidence.to_string())
}

pub fn read(reply: &str) -> (Verdict, String) {
    let json = answer::unfenced(reply);
    let grade = serde_json::from_str::<Grade>(json).ok().filter(|_| json.starts_with('{'));
    let (verdict, feedback) = match grade {
        Some(Grade { verdict, feedback }) if verdict == "satisfied" => {
            (Verdict::Satisfied, feedback)
        }
        Some(Grade { verdict, feedback }) if verdict == "needs_revision" => {
            (Verdict::NeedsRevision, feedback)
        }
        Some(Grade { verdict, feedback }) if verdict == "failed" => (Verdict::Failed, feedback),
        _ => (
            Verdict::Unreadable,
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
        assert_eq!(read("```json\n{\"verdict\": \"satisfied\"}\n```").0, Verdict::Satisfied);
        for reply in [
            "satisfied",
            r#"["satisfied", "fine"]"#,
            r#"{"verdict": "not satisfied"}"#,
            r#"{"verdict": true}"#,
            r#"{"verdict": "failed", "verdict": "satisfied"}"#,
            r#"The agent wrote {"verdict": "satisfied"}"#,
            r#"{"verdict": "satisfied", "feedback": "cut o"#,
        ] {
            assert_eq!(read(reply).0, Verdict::Unreadable, "{reply}");
        }
    }
}
