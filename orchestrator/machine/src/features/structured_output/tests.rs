//! An answer must fit the output schema, and clients see it only once it does.

use crate::testing::*;

const SCHEMA: &str = r#"{"type":"object","required":["urgent"]}"#;
const ANSWER: &str = r#"{"urgent":true}"#;

fn asking() -> Scenario {
    let mut session =
        Scenario::new(Agent { output_schema_json: SCHEMA.into(), ..Default::default() });
    session.send("Triage");
    session
}

fn instruction(schema: &str) -> String {
    format!("berth: [Give your final answer as JSON alone, fitting this schema: {schema}]")
}

#[test]
fn each_turn_shows_the_model_the_schema_also_after_a_fork_or_rewind() {
    let mut session = asking();
    let expected = ["user: Triage", &instruction(SCHEMA)];
    assert_eq!(session.sent(), expected);
    assert_eq!(session.reply(ANSWER).fork().send("Triage").last_sent(2), expected);
    assert_eq!(session.rewind(0).send("Triage").sent(), expected);
}

#[test]
fn an_answer_that_fits_is_released_without_its_code_fence() {
    let mut session = asking();
    assert!(!session.prompt().is_live);
    session.reply(&format!("```json\n{ANSWER}\n```")).assert_completed(ANSWER);
}

#[test]
fn an_answer_that_does_not_fit_goes_back_to_the_model_and_clients_never_see_it() {
    let mut session = asking();
    assert_eq!(
        session.reply("Very urgent").last_sent(1),
        ["berth: [Your answer does not fit the schema: it is not JSON (expected value at line 1 \
          column 1). Answer again, with the JSON alone.]"]
    );
    session.reply(ANSWER).assert_completed(ANSWER);
    assert!(!session.can_clients_read("Very urgent"));
}

#[test]
fn after_three_retries_the_turn_fails_with_no_output_even_across_a_crash() {
    let result = asking().reply("{}").reply("{}").crash().reply("{}").reply("{}").turn_result();
    assert_eq!((result.stop_reason(), &*result.output), (StopReason::InvalidOutput, ""));
    assert!(result.error.starts_with("the answer never fitted the schema: "));
}

#[test]
fn a_turns_schema_replaces_the_agents_for_that_turn() {
    let schema = r#"{"type":"array"}"#;
    let mut session = asking();
    let options = TurnOptions { output_schema_json: schema.into(), ..Default::default() };
    assert_eq!(
        session.reply(ANSWER).send_with("List", options).last_sent(1),
        [instruction(schema)]
    );
    session.reply("[]").assert_completed("[]");
    assert!(session.send("Triage").reply("[]").is_model_called());
}
