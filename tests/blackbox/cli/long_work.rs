//! Tests the CLI's commands for goals, users, forks, rewinds and compaction.

use berth_tests::model::{Model, Reply, Request};
use serde_json::json;

use super::{User, obedient};

fn script(request: &Request) -> Reply {
    if request.system.starts_with("You write the summary") {
        return Reply::text("Words were said.");
    }
    if request.last_result().is_none() && request.last_user_text().contains("Your goal is still") {
        return Reply::call("update_goal", json!({"status": "completed", "note": "All tidy."}));
    }
    obedient(request)
}

#[tokio::test]
async fn a_goal_keeps_the_agent_working_for_its_user() {
    let model = Model::start(script).await;
    let user = User::without_sandbox(&model).await;
    let run = user.berth("run -s s --user ann --goal 'Tidy up' Begin").await;
    run.exited(0).said("\n[Your goal is still active").said("[goal completed: All tidy.]");
    assert_eq!(user.json("sessions show s --json").await["user_id"], "ann");
    assert!(user.ok("sessions show s").await.contains("[goal active: Tidy up]"));
    user.berth("run -s s --user bob hi").await.exited(1).said("has the user ann");
    user.berth("run --goal ' ' hi").await.exited(1).said("cannot set the goal");
    assert_eq!(user.json("sessions list --json").await.as_array().unwrap().len(), 1);
}

#[tokio::test]
async fn the_documented_fork_and_rewind_restore_files_and_conversation() {
    let model = Model::start(script).await;
    let user = User::with_sandbox(&model).await;
    for word in ["one", "two", "three"] {
        user.ok(&format!("run -s demo '$ echo {word} >n'")).await;
    }
    let [fork, rewind] = &User::lines_of("docs/guides/fork.md")[..] else { panic!() };
    assert_eq!(user.ok(fork).await, "other-way\n");
    assert_eq!(user.ok(rewind).await, "rewound the conversation and files to the end of turn 1\n");
    assert_eq!(user.ok("exec other-way cat n").await, "two\n");
    assert_eq!(user.ok("exec demo cat n").await, "one\n");
    assert!(user.ok("sessions show other-way").await.contains("[forked from demo after turn 2]"));

    user.ok("sessions rewind demo --turn 3 --only files").await;
    assert_eq!(user.ok("exec demo cat n").await, "three\n");
    let shown = user.ok("sessions show demo").await;
    assert!(shown.contains("user (turn 1):") && !shown.contains("(turn 2)"), "{shown}");
    user.berth("sessions rewind demo --turn 9").await.exited(1).said("turn");
}

#[tokio::test]
async fn compact_reports_what_it_saved() {
    let model = Model::start(script).await;
    let user = User::without_sandbox(&model).await;
    user.ok(&format!("run -s s '{}'", "word ".repeat(2000))).await;
    user.ok("run -s s more").await;
    let said = user.ok("sessions compact s 'Keep the figures.'").await;
    let figures: Vec<u32> = said.split(' ').filter_map(|word| word.parse().ok()).collect();
    assert!(matches!(figures[..], [before, after] if after < before), "{said}");
    assert!(model.last_request().json.to_string().contains("Keep the figures."));
    assert!(user.ok("sessions show s").await.contains(said.trim()));
}

#[tokio::test]
async fn apply_takes_the_settings_for_long_work_with_short_names() {
    let model = Model::start(script).await;
    let user = User::without_sandbox(&model).await;
    user.write(
        "agent.yaml",
        "agent_id: a
language: French
compaction: {keep_tokens: 8000, model: {context_window: 64000}, instructions: Keep URLs.}
memory: {store_id: support, shared: yes, recall_limit: 0, save: never}
skills: [{skill_id: summarise}]
learn_skills: true
limits: {max_threads: 2, thread_timeout: 90s}
hooks: [{name: h, url: 'http://127.0.0.1:7500', points: [summary, compaction]}]
",
    );
    user.ok("apply agent.yaml").await;
    let agent = user.json("agents show a").await;
    let memory = json!({"store_id": "support", "shared": true, "recall_limit": 0, "save": "SAVE_POLICY_NEVER"});
    assert_eq!(agent["memory"], memory);
    assert_eq!(agent["hooks"][0]["points"], json!(["HOOK_POINT_SUMMARY", "HOOK_POINT_COMPACTION"]));
    assert_eq!(agent["limits"]["thread_timeout"], "90s");
}
