//! Tests the limits on one session's use of the snapshot store and of a node's capacity.

use berth_api::sandbox::v1::Resources;
use berth_api::v1::Environment;
use berth_tests::model::Model;
use berth_tests::{Launch, Postgres, eventually, reason};

use crate::sessions::{GATE, Gate, Stack, obey, snapshots};

#[tokio::test]
async fn commands_that_change_nothing_do_not_count_towards_the_checkpoints_kept() {
    let stack = Stack::with(|launch| launch.flag("checkpoints-kept", 2)).await;
    let chat = stack.chat("a");
    chat.ask("$ echo one > f").await;
    chat.ask("$ rm f").await;
    for _ in 0..3 {
        chat.sh("ls").await;
        chat.ask("$ true").await;
    }
    chat.rewind_to(1).await.unwrap();
    assert_eq!(chat.sh("cat f").await, "one");
}

#[tokio::test]
async fn a_sessions_oldest_checkpoints_are_deleted_once_they_exceed_twice_its_disk() {
    let postgres = Postgres::start().await;
    let on_postgres = Stack::with(|launch| launch.flag("database", postgres.url())).await;
    for stack in [Stack::start().await, on_postgres] {
        let resources = Some(Resources { disk_bytes: 16 << 20, ..Default::default() });
        let environment_id = "default".into();
        stack
            .save_environment(Environment { environment_id, resources, ..Default::default() })
            .await;
        let chat = stack.chat("a");
        for _ in 0..4 {
            chat.ask("$ head -c 12000000 /dev/urandom > build").await;
        }
        let are_two = async || (snapshots(&stack.sandbox).await.len() == 2).then_some(());
        eventually("the oldest to go", are_two).await;
        assert_eq!(reason(chat.rewind_to(2).await), "CHECKPOINT_GONE");
        chat.rewind_to(3).await.unwrap();
    }
}

#[tokio::test]
async fn at_capacity_the_longest_idle_sandbox_is_parked_and_never_a_busy_one() {
    let sandbox = Launch::sandbox().flag("max-sandboxes", 3).flag("max-memory", "4GiB");
    let stack = Stack::of(Model::start(obey).await, sandbox, |launch| launch).await;
    let [busy, old, recent, new] = ["busy", "old", "recent", "new"].map(|name| stack.chat(name));
    busy.try_create().await.unwrap();
    busy.send(&format!("$ {GATE}")).await;
    let gate = Gate::reached(&stack.sandbox).await;
    old.ask("$ echo work > report").await;
    recent.ask("$ true").await;
    let running = async || {
        let mut names = Vec::new();
        for chat in [&busy, &old, &recent, &new] {
            if chat.get().await.sandbox.unwrap().running {
                names.push(chat.id.as_str());
            }
        }
        names
    };
    new.ask("$ true").await;
    assert_eq!(running().await, ["busy", "recent", "new"]);
    assert_eq!(old.sh("cat report").await, "work");
    assert_eq!(running().await, ["busy", "old", "new"]);

    // No sandbox is parked for one that could never fit.
    let resources = Some(Resources { memory_bytes: 5 << 30, ..Default::default() });
    let environment_id = "default".into();
    stack.save_environment(Environment { environment_id, resources, ..Default::default() }).await;
    let refused = stack.chat("huge").run("$ true").await.unwrap();
    assert!(refused.error.contains("--max-memory"), "{refused:?}");
    assert_eq!(running().await, ["busy", "old", "new"]);
    gate.open();
    assert!(busy.turn(1).await.success);
}
