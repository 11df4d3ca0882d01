//! Exit codes. clap gives 2 for a mistake in the arguments.

use berth_api::v1::{EvaluationVerdict, StopReason, TurnResult};

pub const SUCCESS: u8 = 0;
/// The request was refused, or the server could not be reached.
pub const FAILED: u8 = 1;
/// The turn ended without an answer.
pub const NO_ANSWER: u8 = 3;
/// The turn waits for an approval or an answer, and goes on with `berth answer`.
pub const WAITING: u8 = 4;
/// The work was judged, and fell short.
pub const NOT_MET: u8 = 5;
/// The checks could not be run, or the grader gave no verdict.
pub const NOT_JUDGED: u8 = 6;
/// `exec` leaves the low codes to its command, and uses these two as timeout(1) does.
pub const EXEC_TIMED_OUT: u8 = 124;
pub const EXEC_FAILED: u8 = 125;
/// What a shell reports for SIGINT.
pub const INTERRUPTED: u8 = 130;
/// What a shell reports for SIGPIPE.
pub const OUTPUT_CLOSED: u8 = 141;

/// With an outcome, only a verdict counts: an older server would ignore the criteria and succeed.
pub fn of_turn(result: &TurnResult, has_outcome: bool) -> u8 {
    let verdict = result.evaluation.as_ref().map(|it| it.verdict());
    match result.stop_reason() {
        _ if result.success && has_outcome && verdict != Some(EvaluationVerdict::Satisfied) => {
            NOT_JUDGED
        }
        _ if result.success => SUCCESS,
        StopReason::Interrupted => INTERRUPTED,
        StopReason::Waiting => WAITING,
        StopReason::OutcomeNotMet => NOT_MET,
        StopReason::EvaluationError => NOT_JUDGED,
        _ => NO_ANSWER,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_with_no_verdict_does_not_meet_an_outcome() {
        let result = TurnResult { success: true, ..Default::default() };
        assert_eq!([of_turn(&result, false), of_turn(&result, true)], [SUCCESS, NOT_JUDGED]);
    }
}
