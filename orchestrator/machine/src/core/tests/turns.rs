//! How messages start and steer turns, and how turns and sessions end.

use crate::testing::*;
use crate::{Archive, Command, IdleSince, Interrupt, Rejection, Withdraw};

fn session() -> Scenario {
    Scenario::new(Agent::default())
}

fn withdraw(request_id: &str) -> Command {
    Command::Withdraw(Withdraw { request_id: request_id.into() })
}

#[test]
fn a_message_starts_a_turn_and_the_answer_ends_it() {
    let mut session = session();
    assert_eq!(session.send("Hi").status(), SessionState::Running);
    session.wait(seconds(3)).reply("Hello.").assert_completed("Hello.");
    assert_eq!(
        session.event_names().join(" "),
        "SessionCreated MessageReceived TurnStarted ContextOpened ModelCallStarted \
         ModelCallFinished TurnStopping TurnEnded"
    );
    assert_eq!(session.turn_result().execution_time, proto_seconds(3));
    assert_eq!(session.status(), SessionState::Idle);
    assert!(!session.state().is_busy());
}

#[test]
fn messages_for_a_busy_session_each_get_a_turn_in_order() {
    let mut session = session();
    session.send("One").send("Two").send("Three");
    assert_eq!(session.sent(), ["user: One"]);
    session.reply("1").reply("2");
    assert_eq!(session.sent(), ["user: One", "agent: 1", "user: Two", "agent: 2", "user: Three"]);
    assert_eq!(session.state().running_turn(), Some(3));
}

#[test]
fn a_message_can_be_withdrawn_only_before_its_turn_starts() {
    let mut session = session();
    session.send("One").send("Two").command(withdraw("Two"));
    assert_eq!(session.last(Kind::MessageDropped).reason(), DropReason::Withdrawn);
    assert_eq!(session.rejection(withdraw("One")), Rejection::NoSuchPendingMessage);
    session.reply("1").assert_completed("1");
}

#[test]
fn a_steer_reaches_the_model_after_the_results_of_the_current_step() {
    let mut session = Scenario::new(agent_with(&["bash"]));
    session.send("Build it").call_bash("make").steer("Use clang").tool_returns("ok");
    assert_eq!(session.last_sent(2), ["result: ok", "user: Use clang"]);
    assert_eq!(session.count(Kind::TurnStarted), 1);
}

#[test]
fn a_steer_makes_a_turn_that_was_about_to_end_take_another_step() {
    let mut session = session();
    session
        .send("Hi")
        .steer("In French")
        .reply("Hello.")
        .reply("Salut.")
        .assert_completed("Salut.");
    assert_eq!(session.turn_result().steps, 2);
}

#[test]
fn a_steer_that_misses_its_turn_is_dropped_and_starts_no_other() {
    let mut session = session();
    session.steer("Too early").send("Hi").steer("Too late").interrupt();
    let reasons: Vec<_> =
        session.events(Kind::MessageDropped).iter().map(|it| it.reason()).collect();
    assert_eq!(reasons, [DropReason::MissedTurn; 2]);
    assert_eq!(session.count(Kind::TurnStarted), 1);
}

#[test]
fn an_interrupt_closes_the_stream_and_keeps_the_text_so_far() {
    let mut session = session();
    session.send("Count").command(Command::Interrupt(Interrupt { turn: 1 }));
    assert!(session.is_cancelled(Kind::ModelCallStarted));
    session.reply_and_stop("One, tw", ModelStop::Interrupted);
    session.assert_stopped(StopReason::Interrupted, "the turn was interrupted");
    assert_eq!(session.turn_result().output, "One, tw");
}

#[test]
fn an_interrupt_that_names_an_earlier_turn_does_nothing() {
    let mut session = session();
    session.turn("One", "1").send("Two").command(Command::Interrupt(Interrupt { turn: 1 }));
    session.reply("2").assert_completed("2");
}

#[test]
fn queued_messages_survive_a_crash() {
    let mut session = session();
    session.send("One").send("Two").crash().reply("1").reply("2").assert_completed("2");
    assert_eq!(session.turn_result().request_id, "Two");
}

#[test]
fn a_panic_ends_the_turn_and_the_session_goes_on() {
    let mut session = Scenario::new(agent_with(&["bash"]));
    session.send("Build it").call_bash("make").panic_in_driver();
    session.assert_tool_result(CallStatus::CancelUnconfirmed, UNCONFIRMED_RESULT);
    assert_eq!(session.turn_result().stop_reason(), StopReason::InternalError);
    session.turn("Try again", "Done.");
}

#[test]
fn a_session_is_archived_only_between_turns_and_then_takes_no_message() {
    let mut session = session();
    assert_eq!(session.send("Hi").rejection(Command::Archive(Archive {})), Rejection::Busy);
    session.reply("Hello.").command(Command::Archive(Archive {}));
    assert_eq!(session.status(), SessionState::Archived);
    assert_eq!(session.rejection(Command::Send(message("Again"))), Rejection::Closed);
}

#[test]
fn a_session_expires_only_if_it_has_not_been_used_since_the_sweep_saw_it() {
    let mut session = session();
    let stale = IdleSince { micros: session.now().0 };
    session.wait(seconds(1)).turn("Hi", "Hello.");
    assert_eq!(session.rejection(Command::Expire(stale)), Rejection::Busy);
    let fresh = IdleSince { micros: session.now().0 };
    assert_eq!(session.command(Command::Expire(fresh)).status(), SessionState::Expired);
}
