//! The process's exit codes, which scripts rely on. clap exits with 2 for invalid arguments.

use berth_api::v1::{StopReason, TurnResult};

pub const SUCCESS: u8 = 0;
/// The request was refused, or the server could not be reached.
pub const FAILED: u8 = 1;
/// The turn ended without an answer.
pub const NO_ANSWER: u8 = 3;
/// The turn waits for an approval or an answer, and goes on with `berth answer`.
pub const WAITING: u8 = 4;
/// The work was graded, and did not meet the outcome.
pub const NOT_MET: u8 = 5;
/// The checks could not be run, or the grader gave no verdict.
pub const NOT_JUDGED: u8 = 6;
/// A changed file is not where it was asked for: in the `--output` folder, or in the patch.
pub const FILES_MISSING: u8 = 7;
/// `exec` and `shell` leave the low codes to their command, and use these two as timeout(1) does.
pub const EXEC_TIMED_OUT: u8 = 124;
pub const EXEC_FAILED: u8 = 125;
/// What a shell reports for SIGINT.
pub const INTERRUPTED: u8 = 130;
/// What a shell reports for SIGPIPE.
pub const OUTPUT_CLOSED: u8 = 141;

pub fn of_turn(result: &TurnResult) -> u8 {
    match result.stop_reason() {
        _ if result.success => SUCCESS,
        StopReason::Interrupted => INTERRUPTED,
        StopReason::Waiting => WAITING,
        StopReason::OutcomeNotMet => NOT_MET,
        StopReason::EvaluationError => NOT_JUDGED,
        _ => NO_ANSWER,
    }
}
