//! Tests goals, which send the agent back to work until it completes them.

use berth_api::v1::*;
use berth_tests::model::Reply;
use serde_json::json;
use tonic::{Code, Status};

use super::{compact, scripted, set_goal, wants_summary};
use crate::sessions::{Chat, Stack, obey};

async fn get(chat: &Chat) -> GetGoalResponse {
    chat.client()
        .get_goal(GetGoalRequest { session_id: chat.id.clone() })
        .await
        .unwrap()
        .into_inner()
}

async fn update(chat: &Chat, state: GoalState) -> Result<Goal, Status> {
    let request = UpdateGoalRequest {
        session_id: chat.id.clone(),
        state: state.into(),
        ..Default::default()
    };
    Ok(chat.client().update_goal(request).await?.into_inner().goal.unwrap())
}

#[tokio::test]
async fn an_active_goal_sends_the_agent_back_until_it_completes_it() {
    let done = Reply::call("update_goal", json!({ "status": "completed", "note": "All green" }));
    let stack = Stack::replying([Reply::text("Half done."), done, Reply::text("Done.")]).await;
    let chat = stack.chat("a").create().await;
    set_goal(&chat, "Make the tests pass", GoalBudget::default()).await;
    assert_eq!(chat.ask("Start.").await, "Done.");
    let first = &stack.model.requests()[0];
    assert!(
        matches!(first.user_texts()[..], [goal, "Start."] if goal.contains("Make the tests pass"))
    );
    let goal = get(&chat).await.goal.unwrap();
    assert_eq!(
        (goal.state(), goal.note.as_str(), goal.continuations),
        (GoalState::Completed, "All green", 1)
    );
}

#[tokio::test]
async fn a_goal_stays_within_its_budgets_and_can_be_paused_resumed_and_cleared() {
    let stack = scripted(|_| Reply::text("Working.").usage(100, 10, 0)).await;
    let chat = stack.chat("a").create().await;
    assert_eq!(
        update(&chat, GoalState::Paused).await.unwrap_err().code(),
        Code::FailedPrecondition
    );
    let steps = async |reason: StopReason| {
        let before = stack.model.requests().len();
        assert_eq!(chat.run("Go.").await.unwrap().stop_reason(), reason);
        stack.model.requests().len() - before
    };
    set_goal(
        &chat,
        "Everything",
        GoalBudget { max_continuations: Some(2), max_total_tokens: None },
    )
    .await;
    assert_eq!(steps(StopReason::GoalSpent).await, 3);
    assert_eq!(steps(StopReason::Completed).await, 1);
    assert_eq!(update(&chat, GoalState::Active).await.unwrap().continuations, 0);
    assert_eq!(steps(StopReason::GoalSpent).await, 3);

    set_goal(
        &chat,
        "Everything",
        GoalBudget { max_continuations: None, max_total_tokens: Some(200) },
    )
    .await;
    for aside in [GoalState::Paused, GoalState::Blocked] {
        update(&chat, aside).await.unwrap();
        assert_eq!(steps(StopReason::Completed).await, 1);
    }
    update(&chat, GoalState::Active).await.unwrap();
    assert_eq!(steps(StopReason::GoalSpent).await, 2);
    chat.client().clear_goal(ClearGoalRequest { session_id: "a".into() }).await.unwrap();
    assert_eq!(get(&chat).await.goal, None);
}

#[tokio::test]
async fn continue_after_a_limit_finds_the_task_even_once_it_is_summarised() {
    let stack =
        scripted(
            |request| if wants_summary(request) { Reply::text("Things.") } else { obey(request) },
        )
        .await;
    let limits = Some(Limits { max_tool_calls: Some(1), ..Default::default() });
    stack.save_agent(Agent { limits, ..crate::control::agent() }).await;
    let chat = stack.chat("a");
    let task = "Port the lexer.\n$ echo first\n$ echo second";
    assert_eq!(chat.run(task).await.unwrap().stop_reason(), StopReason::MaxToolCalls);
    let frame = get(&chat).await.task_frame.unwrap();
    assert!(frame.objective == task && frame.stopped.contains("max_tool_calls"), "{frame:?}");
    assert!(frame.progress[0].contains("echo first") && frame.next_action.contains("echo second"));

    compact(&chat, "").await.unwrap();
    chat.ask("continue").await;
    let sent = stack.model.last_request();
    let [summary, stopped, "continue"] = sent.user_texts()[..] else { panic!("{sent:?}") };
    assert!(
        summary.contains("Objective: Port the lexer.") && stopped.contains("stopped unfinished")
    );
    chat.ask("Something else.").await;
    assert_eq!(get(&chat).await.task_frame.unwrap().objective, "Something else.");
}
