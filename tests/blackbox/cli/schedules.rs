//! Tests `berth schedules`.

use berth_tests::model::Model;

use super::{User, obedient};

#[tokio::test]
async fn a_schedule_is_created_run_paused_replaced_and_deleted() {
    let model = Model::start(obedient).await;
    let user = User::without_sandbox(&model).await;
    let create = "schedules create leap Report --cron '0 9 29 2 *' --time-zone";
    user.berth(&format!("{create} Paris")).await.exited(1).said("IANA");
    let created = user.ok(&format!("{create} Europe/Paris -l team=a")).await;
    assert!(created.contains("next due at") && created.contains("-02-29"), "{created}");

    let session = user.ok("schedules run leap").await;
    assert!(user.ok("schedules runs leap").await.contains(session.trim()));
    assert!(user.ok("sessions list --schedule leap -l team=a").await.contains(session.trim()));
    assert_eq!(user.json("sessions list --schedule other --json").await, serde_json::json!([]));

    user.ok("schedules pause leap").await;
    assert!(user.ok("schedules replace leap Other --allow-overlap").await.contains("it is paused"));
    user.ok("schedules resume leap").await;
    let shown = user.json("schedules show leap").await;
    assert_eq!(shown["template"]["initial_messages"][0]["text"], "Other");
    assert!(shown["cron"].is_null() && shown["overlap"] == "OVERLAP_ALLOW", "{shown}");

    user.ok("schedules archive leap").await;
    assert!(!user.ok("schedules list").await.contains("leap"));
    assert!(user.ok("schedules list --archived").await.contains("archived"));
    user.ok("schedules delete leap").await;
    user.berth("schedules runs leap").await.exited(1).said("there is no schedule");
}
