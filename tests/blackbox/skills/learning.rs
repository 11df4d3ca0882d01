//! Tests learning: a finished turn becomes a candidate, which can be promoted to a skill.

use berth_api::v1::event::Kind;
use berth_tests::model::{Model, Reply};
use berth_tests::{Launch, Postgres, reason};
use serde_json::json;

use super::*;
use crate::sessions::{Chat, Stack, obey};

/// Starts a stack whose model distils a transcript containing `lesson NAME SCORE` into that skill.
async fn start(flags: impl FnOnce(Launch) -> Launch) -> Stack {
    let model = Model::start(|request| {
        if !request.system.contains("You distil") {
            return obey(request);
        }
        let Some((_, lesson)) = request.last_user_text().split_once("lesson ") else {
            return Reply::text("I learned nothing.");
        };
        let words = Vec::from_iter(lesson.split_whitespace());
        let score: f64 = words[1].parse().unwrap();
        let skill = json!({"name": words[0], "description": "When: asked", "instructions": "Do it twice", "score": score});
        Reply::text(format!("```json\n{skill}\n```"))
    });
    let stack = Stack::of(model.await, Launch::sandbox(), flags).await;
    stack.save_agent(Agent { learn_skills: true, ..agent(&["summarise"]) }).await;
    stack
}

fn with_calls(count: usize, words: &str) -> String {
    format!("{words}\n{}", vec![load("summarise"); count].join("\n"))
}

async fn learn(chat: &Chat, words: &str) -> SkillProposed {
    chat.ask(&with_calls(2, words)).await;
    chat.until("a proposal", |kind| match kind {
        Kind::SkillProposed(proposed) => Some(proposed),
        _ => None,
    })
    .await
}

/// Lists the candidates, one per page.
async fn listed(stack: &Stack, state: SkillCandidateState) -> Vec<String> {
    let (mut names, mut page_token) = (Vec::new(), String::new());
    loop {
        let request = ListSkillCandidatesRequest { page_size: 1, page_token, state: state.into() };
        let page = client(&stack.berth).list_skill_candidates(request).await.unwrap().into_inner();
        names.extend(page.candidates.into_iter().map(|candidate| candidate.skill_id));
        page_token = page.next_page_token;
        if page_token.is_empty() {
            return names;
        }
    }
}

fn as_it_is(candidate_id: &str) -> PromoteSkillCandidateRequest {
    PromoteSkillCandidateRequest { candidate_id: candidate_id.into(), ..Default::default() }
}

async fn promote(stack: &Stack, request: PromoteSkillCandidateRequest) -> Result<Skill, Status> {
    Ok(client(&stack.berth).promote_skill_candidate(request).await?.into_inner().skill.unwrap())
}

async fn reject(stack: &Stack, candidate_id: &str) -> Result<(), Status> {
    let request = RejectSkillCandidateRequest { candidate_id: candidate_id.into() };
    client(&stack.berth).reject_skill_candidate(request).await.map(drop)
}

async fn candidates_are_reviewed(flags: impl FnOnce(Launch) -> Launch) {
    let stack = start(flags).await;
    let poor = learn(&stack.chat("a"), "lesson poor 0.2").await.candidate_id;
    let good = learn(&stack.chat("b"), "lesson good 0.9").await.candidate_id;
    learn(&stack.chat("c"), "lesson tied 0.2").await;
    assert_eq!(listed(&stack, SkillCandidateState::Unspecified).await, ["good", "poor", "tied"]);
    let request = GetSkillCandidateRequest { candidate_id: good.clone() };
    let found = client(&stack.berth).get_skill_candidate(request).await.unwrap().into_inner();
    let found = found.candidate.unwrap();
    assert_eq!((&*found.session_id, found.score, &*found.instructions), ("b", 0.9, "Do it twice"));
    assert_eq!(reason(get(&stack.berth, "good", 0).await), "SKILL_NOT_FOUND");

    let skill = promote(&stack, as_it_is(&good)).await.unwrap();
    assert_eq!((&*skill.skill_id, skill.version, &*skill.description), ("good", 1, "When: asked"));
    assert_eq!(promote(&stack, as_it_is(&good)).await.unwrap(), skill);
    let edited = PromoteSkillCandidateRequest { instructions: "Late".into(), ..as_it_is(&good) };
    assert_eq!(reason(promote(&stack, edited).await), "CANDIDATE_REVIEWED");
    assert_eq!(reason(reject(&stack, &good).await), "CANDIDATE_REVIEWED");
    for _ in 0..2 {
        reject(&stack, &poor).await.unwrap();
    }
    assert_eq!(reason(promote(&stack, as_it_is(&poor)).await), "CANDIDATE_REVIEWED");
    assert_eq!(listed(&stack, SkillCandidateState::Pending).await, ["tied"]);
    assert_eq!(listed(&stack, SkillCandidateState::Promoted).await, ["good"]);
    assert_eq!(listed(&stack, SkillCandidateState::Rejected).await, ["poor"]);

    stack.chat("b").delete().await;
    assert_eq!(reason(reject(&stack, &good).await), "CANDIDATE_NOT_FOUND");
    stack.save_agent(agent(&["good"])).await;
    assert_eq!(stack.chat("d").ask(&load("good")).await, "Do it twice");
}

#[tokio::test]
async fn a_turn_becomes_a_skill_only_once_a_person_promotes_it_in_sqlite() {
    candidates_are_reviewed(|launch| launch).await;
}

#[tokio::test]
async fn a_turn_becomes_a_skill_only_once_a_person_promotes_it_in_postgres() {
    let postgres = Postgres::start().await;
    candidates_are_reviewed(|launch| launch.flag("database", postgres.url())).await;
}

#[tokio::test]
async fn a_candidate_can_be_edited_and_replaces_a_skill_only_on_request() {
    let stack = start(|launch| launch).await;
    save(&stack.berth, "pdf", "By hand").await;
    let id = learn(&stack.chat("a"), "lesson summarise 1").await.candidate_id;
    let edited = PromoteSkillCandidateRequest {
        skill_id: "pdf".into(),
        description: "Better".into(),
        instructions: "Do it once".into(),
        ..as_it_is(&id)
    };
    assert_eq!(reason(promote(&stack, as_it_is(&id)).await), "SKILL_EXISTS");
    assert_eq!(reason(promote(&stack, edited.clone()).await), "SKILL_EXISTS");
    let wordy = PromoteSkillCandidateRequest { description: "x".repeat(5_000), ..edited.clone() };
    assert_refused(promote(&stack, wordy).await, Code::InvalidArgument, "description:");

    let skill =
        promote(&stack, PromoteSkillCandidateRequest { replace: true, ..edited }).await.unwrap();
    assert_eq!((skill.version, &*skill.description), (2, "Better"));
    assert_eq!(get(&stack.berth, "pdf", 0).await.unwrap().instructions, "Do it once");
}

#[tokio::test]
async fn nothing_is_learned_from_one_call_or_without_opting_in_or_from_an_invalid_skill() {
    let stack = start(|launch| launch).await;
    let chat = stack.chat("a");
    chat.ask(&with_calls(1, "lesson single 1")).await;
    let proposed = learn(&chat, "Anything").await;
    assert!(
        proposed.candidate_id.is_empty() && proposed.error.contains("not a skill"),
        "{proposed:?}"
    );

    stack.save_agent(agent(&["summarise"])).await;
    let unasked = stack.chat("b");
    unasked.ask(&with_calls(2, "lesson unasked 1")).await;
    unasked.ask("More").await;
    let requests = stack.model.requests();
    assert_eq!(requests.iter().filter(|request| request.system.contains("You distil")).count(), 1);
    assert_eq!(listed(&stack, SkillCandidateState::Pending).await, [""; 0]);
}

#[tokio::test]
async fn a_reply_that_a_guardrail_held_back_is_not_distilled() {
    let stack = start(|launch| launch).await;
    let guardrail =
        Guardrail { pattern: "ing".into(), replacement: Some("*".into()), ..Default::default() };
    let guarded = Agent { output_guardrails: vec![guardrail], ..agent(&["summarise"]) };
    stack.save_agent(Agent { learn_skills: true, ..guarded }).await;
    learn(&stack.chat("a"), "lesson brief 1").await;
    let request = stack.model.last_request();
    let transcript = request.last_user_text();
    assert!(transcript.contains("default calls load_skill"), "{transcript}");
    assert!(!transcript.contains("\ndefault: "), "{transcript}");
}
