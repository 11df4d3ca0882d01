//! Tests the limits on schedules.

use serde_json::{Value, json};

use crate::rows::*;
use crate::stack::Stack;
use crate::tally::Tally;
use crate::{DAY, KIB, MIB};

fn request() -> Value {
    let template = json!({ "initial_messages": [{ "text": "Go" }] });
    json!({ "schedule": { "template": template, "cron": { "expression": "0 0 29 2 *" } } })
}

#[tokio::test]
async fn schedules_are_limited() {
    let (stack, mut tally) = (Stack::alone().await, Tally::default());
    let api = &stack.api;
    let rows = [
        most("schedule.name", 256, text),
        most("schedule.description", 8 * KIB, text),
        most("schedule.cron.expression", 256, |n| format!("{:n$}", "0 0 29 2 *").into()),
        least("schedule.cron.expression", 10, |n| format!("0,{n} 0 0 29 2 *").into()),
        most("schedule.catch_up_window", 7 * DAY, seconds).stated("7d"),
        least("schedule.catch_up_window", 60, seconds).stated("1m"),
    ];
    tally.fields(api, "CreateSchedule", request(), rows).await;
    let template = async |bytes: usize| {
        let text = |bytes| json!({ "text": x(payload(payload(bytes - 1))) });
        let messages = json!([text(MIB), text(bytes - MIB)]);
        api.call("CreateSchedule", with(&request(), "schedule.template.initial_messages", messages))
            .await
    };
    tally.refuses("a template", 2 * MIB, &["schedule.template", "2097152"], template).await;

    let count = async |count: usize| {
        stack.sql(&format!(
            "DELETE FROM schedules;
             WITH RECURSIVE n (i) AS (SELECT 2 UNION SELECT i + 1 FROM n WHERE i < {count})
             INSERT INTO schedules SELECT 'default', i, '', 2, '', 0, NULL, NULL, x'', x'' FROM n"
        ));
        api.call("CreateSchedule", request()).await
    };
    tally.refuses("schedules", 1_000, &["QUOTA_EXCEEDED", "1000 schedules"], count).await;
}

#[tokio::test]
async fn a_schedule_keeps_its_last_runs() {
    let (stack, mut tally) = (Stack::alone().await, Tally::default());
    let keeps = async |count: usize| {
        let id = format!("s{count}");
        stack.api.must("CreateSchedule", with(&request(), "schedule.schedule_id", json!(id))).await;
        stack.sql(&format!(
            "WITH RECURSIVE n (i) AS (SELECT 2 UNION SELECT i + 1 FROM n WHERE i < {count})
             INSERT INTO schedule_runs SELECT '{id}-' || i, 'default', '{id}', i, 0, 4, i, '', 0, 0, x'', x'' FROM n"
        ));
        stack.api.must("RunSchedule", json!({ "schedule_id": id })).await;
        stack.api.call("GetScheduleRun", json!({ "run_id": format!("{id}-2") })).await.is_ok()
    };
    tally.cuts("runs", 1_000, keeps).await;
}
