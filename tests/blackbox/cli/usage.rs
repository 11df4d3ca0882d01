//! Tests `berth usage`, and through it the counting of real calls.

use berth_tests::model::{Model, Reply};

use super::{Running, User};

const PRICED: &str = "\
agent_id: priced
model: {name: anthropic/dear, prices: {input: 1000, output: 10000, cache_read: 100}}
";

#[tokio::test]
async fn each_call_counts_once_under_its_model_agent_and_label() {
    let model = Model::start(|_| Reply::text("Done.").usage(1000, 10, 200)).await;
    let user = User::without_sandbox(&model).await;
    user.write("priced.yaml", PRICED);
    user.ok("apply priced.yaml").await;
    user.ok("run -s red --agent priced --label team=red one").await;
    user.ok("sessions fork red copy").await;
    user.ok("run -s copy two").await;
    user.ok("run -s plain --model anthropic/unlisted three").await;
    user.ok("sessions delete plain").await;

    let table = user.ok("usage --by label:team,agent,model").await;
    let lines = table.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" "));
    let lines = Vec::from_iter(lines);
    assert_eq!(lines[1], "(none) default anthropic/unlisted 1 1000 200 0 10 0 unknown");
    assert_eq!(lines[2], "red priced anthropic/dear 2 2000 400 0 20 0 2.2400");
    assert!(lines[3].starts_with("total 3 3000 600 0 30 0 at least 2.2400"), "{table}");

    let mut with_defaults = user.command("usage --by label:team,agent,model");
    with_defaults.env("BERTH_MODEL", "anthropic/dear").env("BERTH_AGENT", "priced");
    let report = Running::spawn(with_defaults.env("BERTH_LABEL", "team=red")).finish().await;
    assert_eq!(report.stdout, table);

    let rows = user.json("usage --json --by day --label team=red").await;
    let day = rows[0]["group"][0].as_str().unwrap();
    let from_then = user.json(&format!("usage --json --by agent --since {day}")).await;
    assert_eq!(from_then.as_array().unwrap().len(), 2);
    assert_eq!(user.ok("usage --json --until 2020-01-01").await.trim(), "[]");
}

#[tokio::test]
async fn a_bad_report_names_its_field() {
    let user = User::of(berth_tests::Launch::orchestrator_alone()).await;
    for (flags, error) in [
        ("--since 2026-02-30", "first_day: is \"2026-02-30\"; write a date as YYYY-MM-DD"),
        ("--since 2026-02-02 --until 2026-02-01", "last_day: is 2026-02-01, before"),
        ("--by day,team", "group_by[1]: is \"team\"; use day, model, agent or label:NAME"),
        ("--by day,day,day,day,day,day,day,day,day", "has 9 entries, and the limit is 8"),
    ] {
        user.berth(&format!("usage {flags}")).await.exited(1).said(error);
    }
}
