//! A turn that several participants speak in order, on one shared transcript.

use crate::testing::*;

fn participant(name: &str) -> Participant {
    Participant { agent_id: name.into(), ..Default::default() }
}

fn round(writer: Participant) -> RoundRobin {
    RoundRobin { participants: vec![writer, participant("critic")], ..Default::default() }
}

fn speaking(round: RoundRobin) -> Scenario {
    let mut session = Scenario::new(agent_with(&["bash", "read"]));
    session.send_with("A slogan", TurnOptions { round_robin: Some(round), ..Default::default() });
    session
}

fn plain_round() -> Scenario {
    speaking(round(participant("writer")))
}

fn requiring_bash(mode: RoundMode) -> Scenario {
    let tool = RequiredTool { name: "bash".into(), arguments_json: r#"{"command":"lint"}"#.into() };
    let writer = Participant { required_tool: Some(tool), ..participant("writer") };
    speaking(RoundRobin { mode: mode.into(), ..round(writer) })
}

/// Each speech as `name: words`, and why there were no more.
fn speeches(session: &Scenario) -> (String, RoundEnd) {
    let round = session.turn_result().round.unwrap();
    let lines = round.speeches.iter().map(|it| format!("{}: {}", it.agent_id, it.output));
    (lines.collect::<Vec<_>>().join(", "), round.end())
}

#[test]
fn participants_speak_in_order_three_times_in_all_even_across_a_crash() {
    let mut session = plain_round();
    session.reply("Tea").crash().reply("Dull").reply("Tea!").assert_completed("Tea!");
    assert_eq!(
        speeches(&session),
        ("writer: Tea, critic: Dull, writer: Tea!".into(), RoundEnd::Limit)
    );
}

#[test]
fn each_participant_is_told_its_part_and_uses_its_own_model() {
    let model = Some(ModelSettings { name: "test/poet".into(), ..Default::default() });
    let writer = Participant { system_prompt: "Rhyme.".into(), model, ..participant("writer") };
    let mut session = speaking(RoundRobin { closing_phrase: "APPROVED".into(), ..round(writer) });
    assert_eq!(
        session.system_prompt(),
        "You are writer, one of these participants, who speak in turn: writer, critic. The others' \
         words come under their names. Speak only for yourself. To end the discussion, put \
         \"APPROVED\" alone on your last line.\n\nRhyme."
    );
    assert_eq!(session.prompt().settings.name, "test/poet");
    assert!(session.reply("Tea").system_prompt().starts_with("You are critic, "));
    assert_eq!(session.prompt().settings.name, DEFAULT_MODEL);
}

#[test]
fn a_participant_has_only_its_own_tools_and_reads_only_the_others_words() {
    let mut session =
        speaking(round(Participant { tools: vec!["b*".into()], ..participant("writer") }));
    assert_eq!(session.tool_names(), ["bash"]);
    assert!(session.call_bash("ls").tool_returns("a").reply("Tea").tool_names().is_empty());
    let messages = &session.prompt().messages;
    assert_eq!(messages.len(), 2);
    assert_eq!(
        (messages[1].role(), &messages[1].content),
        (Role::User, &vec![text("writer: Tea")])
    );
}

#[test]
fn the_closing_phrase_ends_the_round_only_as_a_last_sentence() {
    let mut session = speaking(RoundRobin {
        closing_phrase: "APPROVED".into(),
        max_speeches: Some(9),
        ..round(participant("writer"))
    });
    session.reply("Tea").reply("Not approved").reply("Tea!").reply("Good. Approved!");
    assert_eq!(speeches(&session).1, RoundEnd::ClosingPhrase);
}

#[test]
fn a_participant_who_speaks_twice_in_a_row_gets_a_cue() {
    let alone = RoundRobin { participants: vec![participant("writer")], ..Default::default() };
    assert_eq!(
        speaking(alone).reply("Tea").last_sent(1),
        ["berth: [It is writer's turn to speak.]"]
    );
}

#[test]
fn a_required_tool_runs_with_its_fixed_arguments() {
    let mut session = requiring_bash(RoundMode::Strict);
    assert!(
        session
            .system_prompt()
            .ends_with(" Each time that you speak, call bash before you answer.")
    );
    let lint = bash_invocation("lint");
    assert_eq!(session.call_bash("other").tool_run().invocation, lint);
    assert!(session.tool_returns("ok").reply("Tea").last(Kind::SpeechEnded).called_required_tool);
}

#[test]
fn skipping_a_required_tool_stops_the_turn_only_in_strict_mode() {
    assert!(
        !requiring_bash(RoundMode::Auto).reply("Tea").last(Kind::SpeechEnded).called_required_tool
    );
    requiring_bash(RoundMode::Strict).reply("Tea").assert_stopped(
        StopReason::PolicyViolation,
        r#"the participant "writer" did not run its required tool "bash""#,
    );
}

#[test]
fn a_round_that_is_stopped_reports_the_speeches_so_far() {
    let expected = ("writer: Tea".into(), RoundEnd::Stopped);
    assert_eq!(speeches(plain_round().reply("Tea").interrupt()), expected);
}

#[test]
fn after_the_round_the_agent_speaks_for_itself_also_in_a_fork_or_after_a_rewind() {
    let assert_agent_speaks = |session: &mut Scenario| {
        assert_eq!(session.send("Sum up").tool_names(), ["bash", "read"]);
        assert_eq!(session.prompt().messages[2].content, [text("critic: Dull")]);
        assert_eq!(session.reply("Tea wins.").turn_result().round, None);
    };
    let mut session = plain_round();
    assert_agent_speaks(session.reply("Tea").reply("Dull").reply("Tea!"));
    assert_agent_speaks(&mut session.fork_at(1));
    assert_agent_speaks(session.rewind(1));
}

#[test]
fn each_round_starts_again_with_its_first_participant() {
    let mut session = plain_round();
    let round_robin = Some(round(participant("writer")));
    session.reply("Tea").interrupt();
    session.send_with("Another", TurnOptions { round_robin, ..Default::default() });
    assert!(session.system_prompt().starts_with("You are writer, "));
}
