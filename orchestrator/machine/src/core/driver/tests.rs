//! The driver's guarantees, one case at a time. The simulator checks them under random schedules.

use berth_api::v1::content_block::Block;
use berth_api::v1::{
    Agent, Delivery, MessageReceived, ModelCallFailed, ModelCallFinished, ModelFailure, ModelStop,
    SessionCreated, StopReason, ToolCall, Toolset,
};

use super::*;
use crate::{Effect, Interrupt, SendMessage, Work, block};

const NOW: Time = Time(1_800_000_000_000_000);

/// A shell whose store is a list of events.
struct Shell {
    driver: Driver,
    recovery: Recovery,
    log: Vec<Event>,
}

impl Shell {
    fn new() -> Self {
        let agent = Agent { toolset: Some(Toolset::default()), ..Default::default() };
        let created = SessionCreated { agent: Some(agent), ..Default::default() };
        let mut state = Box::new(State::new("session"));
        let mut log = Vec::new();
        state.record(vec![Kind::SessionCreated(created)], NOW, &mut log);
        let mut recovery = Recovery::default();
        Self { driver: Driver::resume(state, &mut recovery, NOW), recovery, log }
    }

    /// A session whose first model call is running.
    fn calling_model() -> (Self, EffectId) {
        let mut shell = Self::new();
        shell.take([(1, message("first"))]);
        shell.commit();
        let id = shell.started().id;
        (shell, id)
    }

    fn take<const N: usize>(&mut self, commands: [(i64, Command); N]) {
        self.driver.take_commands(commands, &mut self.recovery, NOW);
    }

    fn commit(&mut self) -> Batch {
        let batch = self.driver.decide(&self.recovery, NOW);
        self.log.extend(batch.events.iter().cloned());
        self.driver.committed(false, &mut self.recovery);
        batch
    }

    /// The one task that the driver starts next.
    fn started(&mut self) -> Task {
        match self.driver.task_actions(NOW).pop() {
            Some(TaskAction::Start(task)) => task,
            other => panic!("expected a task to start, not {other:?}"),
        }
    }

    fn reload(&mut self) {
        let mut state = Box::new(State::new("session"));
        self.log.iter().for_each(|event| state.apply(event));
        self.driver = Driver::resume(state, &mut self.recovery, NOW);
    }

    fn panic(&mut self) {
        self.recovery.panicked();
        self.reload();
    }
}

fn message(request_id: &str) -> Command {
    let message = MessageReceived {
        request_id: request_id.into(),
        content: vec![block(Block::Text("Hello.".into()))],
        delivery: Delivery::NextTurn.into(),
        ..Default::default()
    };
    let default_model = "test/model".into();
    Command::Send(SendMessage { message: Box::new(message), default_model, ..Default::default() })
}

fn interrupt() -> Command {
    Command::Interrupt(Interrupt::default())
}

fn reply(content: Block) -> EffectResult {
    let stop = ModelStop::Finished.into();
    EffectResult::Replied(ModelCallFinished {
        content: vec![block(content)],
        stop,
        ..Default::default()
    })
}

fn answer() -> EffectResult {
    reply(Block::Text("Done.".into()))
}

fn bash_call() -> EffectResult {
    let arguments_json = r#"{"command":"true"}"#.into();
    reply(Block::ToolCall(ToolCall { name: "bash".into(), arguments_json, ..Default::default() }))
}

fn rejections(batch: &Batch) -> Vec<(i64, Option<Rejection>)> {
    batch.taken.iter().map(|taken| (taken.position, taken.rejection)).collect()
}

#[test]
fn a_task_starts_once_and_is_dropped_when_its_effect_is_settled() {
    let (mut shell, id) = Shell::calling_model();
    shell.commit();
    assert_eq!(shell.driver.task_actions(NOW), []);

    shell.driver.task_ended(id, answer(), NOW);
    assert!(!shell.commit().is_busy);
    assert_eq!(shell.driver.task_actions(NOW), [TaskAction::Abort(id)]);
}

#[test]
fn a_task_is_cancelled_once() {
    let (mut shell, id) = Shell::calling_model();
    shell.take([(2, interrupt())]);
    shell.commit();
    assert_eq!(shell.driver.task_actions(NOW), [TaskAction::Cancel(id)]);
    shell.commit();
    assert_eq!(shell.driver.task_actions(NOW), []);
}

#[test]
fn a_late_result_is_ignored() {
    let (mut shell, id) = Shell::calling_model();
    shell.driver.task_ended(id, answer(), NOW);
    shell.commit();
    shell.driver.task_ended(id, answer(), NOW);
    assert_eq!(shell.commit().events, []);
}

#[test]
fn an_inherited_effect_is_started_again_but_not_as_the_first_attempt() {
    let (mut shell, id) = Shell::calling_model();
    shell.driver.task_ended(id, bash_call(), NOW);
    shell.commit();
    let first = shell.started();
    assert!(first.is_first);

    shell.reload();
    shell.commit();
    assert_eq!(shell.started(), Task { is_first: false, ..first });
}

#[test]
fn an_interrupt_finds_the_turn_of_a_message_in_the_same_batch() {
    let mut shell = Shell::new();
    shell.take([(1, message("first")), (2, interrupt())]);
    let turns: Vec<i32> = shell.commit().taken.iter().map(|taken| taken.turn).collect();
    assert_eq!(turns, [0, 1]);
    assert!(shell.started().is_cancelled);
}

#[test]
fn the_inbox_is_read_on_resuming_and_then_only_if_it_may_have_commands() {
    let mut shell = Shell::new();
    assert!(shell.driver.should_read_inbox());
    shell.commit();
    assert!(!shell.driver.should_read_inbox());
    shell.driver.inbox_changed();
    assert!(shell.driver.should_read_inbox());
    shell.driver.committed(true, &mut shell.recovery);
    assert!(shell.driver.should_read_inbox());
    shell.driver.stop();
    assert!(!shell.driver.should_read_inbox());
}

#[test]
fn a_retry_sets_an_alarm_unless_the_driver_is_stopping() {
    let (mut shell, id) = Shell::calling_model();
    let failure = ModelCallFailed { failure: ModelFailure::Transient.into(), ..Default::default() };
    shell.driver.task_ended(id, EffectResult::ModelFailed(failure), NOW);
    shell.commit();
    assert!(shell.driver.alarm().is_some_and(|time| time > NOW));
    shell.driver.stop();
    assert_eq!(shell.driver.alarm(), None);
}

#[test]
fn a_stopping_driver_finishes_the_model_call_and_hands_over_before_the_next_turn() {
    let (mut shell, id) = Shell::calling_model();
    shell.take([(2, message("second"))]);
    shell.driver.stop();
    assert!(!shell.commit().hands_over);

    shell.driver.task_ended(id, answer(), NOW);
    let batch = shell.commit();
    assert!(batch.hands_over && batch.is_busy);
    assert_eq!(batch.summary.turns, 1);
    assert_eq!(batch.summary.last_stop_reason(), StopReason::Completed);
}

#[test]
fn a_panic_in_a_task_aborts_the_turn() {
    let (mut shell, id) = Shell::calling_model();
    shell.driver.task_panicked(id, NOW);
    assert_eq!(shell.commit().summary.last_stop_reason(), StopReason::InternalError);
    assert_eq!(shell.driver.task_actions(NOW), []);
    assert_eq!(shell.driver.alarm(), None);
}

#[test]
fn an_effect_that_outlives_its_panicked_task_is_started_again_after_a_delay() {
    let id = EffectId(1);
    let pending = || [(id, Effect::new(Work::CallModel))].into();
    let mut tasks = Tasks::new(0);
    tasks.reconcile(pending(), NOW);
    assert!(tasks.panicked(id, NOW));
    assert_eq!(tasks.reconcile(pending(), NOW), []);

    let later = tasks.next_restart().unwrap();
    let again = Task { id, work: Work::CallModel, is_first: false, is_cancelled: false };
    assert_eq!(tasks.reconcile(pending(), later), [TaskAction::Start(again)]);
    assert_eq!(tasks.next_restart(), None);
    assert!(!tasks.panicked(id, later));
}

#[test]
fn after_a_panic_the_aborted_turn_is_committed_before_the_next_one_starts() {
    let (mut shell, _) = Shell::calling_model();
    shell.take([(2, message("second"))]);
    shell.commit();
    shell.panic();
    let summary = shell.commit().summary;
    assert_eq!(summary.turns, 1);
    assert_eq!(summary.last_stop_reason(), StopReason::InternalError);

    assert!(shell.driver.should_read_inbox());
    assert_eq!(shell.commit().summary.turns, 2);
    assert_eq!(shell.started().work, Work::CallModel);
}

#[test]
fn only_the_command_that_caused_a_panic_is_rejected() {
    let mut shell = Shell::new();
    shell.take([(1, message("first")), (2, message("second"))]);
    shell.panic();
    shell.take([(1, message("first")), (2, message("second")), (3, message("third"))]);
    assert_eq!(rejections(&shell.commit()), [(1, None), (2, Some(Rejection::Internal))]);
    shell.take([(3, message("third"))]);
    assert_eq!(rejections(&shell.commit()), [(3, None)]);
}

#[test]
fn a_command_whose_commit_failed_is_not_blamed_for_a_later_panic() {
    let mut shell = Shell::new();
    shell.take([(1, message("first"))]);
    shell.reload();
    shell.panic();
    shell.take([(1, message("first"))]);
    assert_eq!(rejections(&shell.commit()), [(1, None)]);
}

#[test]
fn a_command_whose_commit_failed_is_not_blamed_for_an_earlier_panic() {
    let mut shell = Shell::new();
    shell.panic();
    shell.take([(1, message("first"))]);
    shell.reload();
    shell.take([(1, message("first"))]);
    assert_eq!(rejections(&shell.commit()), [(1, None)]);
}
