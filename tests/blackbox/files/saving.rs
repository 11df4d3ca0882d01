//! Tests that files are saved before their sandbox is parked or deleted.

use std::fs;

use berth_api::sandbox::v1::DeleteSnapshotRequest;
use berth_api::v1::SessionState;
use berth_tests::model::Model;
use berth_tests::{Launch, docker, eventually, reason};

use crate::node::packs;
use crate::sessions::{Stack, obey};

#[tokio::test]
async fn a_background_jobs_files_are_in_a_fork_of_the_current_state_and_survive_an_archive() {
    let stack = Stack::start().await;
    let chat = stack.chat("a");
    chat.write_in_background(&stack, "first", "1").await;
    assert_eq!(chat.fork_at(None).await.unwrap().sh("cat first").await, "1");
    chat.write_in_background(&stack, "second", "2").await;
    chat.archive().await.unwrap();
    chat.until_released().await;
    assert_eq!(chat.fork_at(None).await.unwrap().sh("cat second").await, "2");
}

#[tokio::test]
async fn a_background_jobs_files_survive_expiry() {
    let mut stack = Stack::with(|launch| launch.flag("sweep-interval", "100ms")).await;
    let chat = stack.chat("a");
    chat.write_in_background(&stack, "model", "trained").await;
    stack.berth.set_flag("idle-ttl", "10ms");
    stack.berth.restart().await;
    chat.until_released().await;
    assert_eq!(chat.get().await.state(), SessionState::Expired);

    stack.berth.set_flag("idle-ttl", "7d");
    stack.berth.restart().await;
    assert_eq!(chat.fork_at(None).await.unwrap().sh("cat model").await, "trained");
}

#[tokio::test]
async fn parking_saves_the_files_and_the_model_is_told_which_it_lost() {
    let mut stack = Stack::with(|launch| launch.flag("sweep-interval", "100ms")).await;
    let chat = stack.chat("a");
    chat.ask("$ mkdir /dev/shm/build; touch /tmp/notes.txt /dev/shm/cache").await;
    chat.write_in_background(&stack, "model", "trained").await;
    stack.berth.set_flag("idle-timeout", "10ms");
    stack.berth.restart().await;
    chat.until_parked().await;
    stack.berth.set_flag("idle-timeout", "1h");
    stack.berth.restart().await;

    chat.ask("Hello").await;
    let request = stack.model.last_request();
    let notice = request.user_texts().into_iter().find(|text| text.contains("was reset")).unwrap();
    assert!(notice.contains(r#"["/dev/shm/build/", "/dev/shm/cache"]"#), "{notice}");
    // With the volumes gone, only the checkpoint can have the job's work.
    remove_volumes(&stack);
    assert!(chat.ask("$ cat /tmp/notes.txt model").await.starts_with("trained"));
}

#[tokio::test]
async fn a_turn_that_only_read_a_background_jobs_work_saves_it() {
    let stack = Stack::start().await;
    let chat = stack.chat("a");
    chat.write_in_background(&stack, "model", "trained").await;
    assert!(chat.ask(r#"!read {"file_path": "model"}"#).await.contains("trained"));
    assert_eq!(chat.fork_at(Some(2)).await.unwrap().sh("cat model").await, "trained");
}

#[tokio::test]
async fn a_rewind_keeps_uploads_and_background_work_and_can_be_undone() {
    let stack = Stack::start().await;
    let chat = stack.chat("a");
    chat.ask("$ touch one").await;
    chat.upload("upload", b"x").await.unwrap();
    chat.write_in_background(&stack, "job", "x").await;
    chat.upload("late", b"x").await.unwrap();

    chat.rewind_to(1).await.unwrap();
    assert_eq!(chat.sh("echo *").await, "one");
    chat.rewind_to(2).await.unwrap();
    assert_eq!(chat.sh("echo *").await, "job late one upload");
    let sequence = chat.rewind_to(2).await.unwrap();
    assert_eq!(chat.sh("echo *").await, "one upload");
    chat.undo_rewind(sequence).await.unwrap();
    assert_eq!(chat.sh("echo *").await, "job late one upload");
    assert!(chat.undo_rewind(1).await.unwrap_err().message().starts_with("undo_sequence: is 1"));
}

#[tokio::test]
async fn a_damaged_checkpoint_replaces_no_sandbox() {
    let stack = Stack::start().await;
    let chat = stack.chat("a");
    chat.ask("$ head -c 100000 /dev/urandom > data; sleep 0.1").await;
    let sum = chat.sh("sha256sum data").await;
    let packs = packs(&stack.sandbox);
    chat.ask("$ echo work > report").await;
    for pack in packs {
        let mut bytes = fs::read(&pack).unwrap();
        bytes[0] ^= 1;
        fs::write(pack, bytes).unwrap();
    }
    assert_eq!(reason(chat.rewind_to(1).await), "CHECKPOINT_DAMAGED");

    // The second turn's checkpoint shares the damage, so archiving has to store the file again.
    chat.archive().await.unwrap();
    chat.until_released().await;
    let fork = chat.fork_at(None).await.unwrap();
    assert_eq!(fork.sh("sha256sum data; cat report").await, format!("{sum}\nwork"));
}

#[tokio::test]
async fn a_missing_checkpoint_is_named_and_an_earlier_one_still_works() {
    let stack = Stack::start().await;
    let chat = stack.chat("a");
    chat.ask("$ echo v1 > report").await;
    chat.ask("$ echo v2 > report").await;
    let fork = chat.fork_at(Some(2)).await.unwrap();
    let snapshot_id = chat.checkpoints().await.remove(1).snapshot_id;
    stack.sandbox.sandboxes().delete_snapshot(DeleteSnapshotRequest { snapshot_id }).await.unwrap();
    let failed = fork.run("$ cat report").await.unwrap();
    assert!(failed.error.contains("last checkpoint is not in the snapshot store"), "{failed:?}");
    fork.rewind_to(1).await.unwrap();
    assert_eq!(fork.sh("cat report").await, "v1");
}

#[tokio::test]
async fn a_sandbox_that_has_lost_its_volumes_is_not_saved_over_the_last_checkpoint() {
    let stack = Stack::start().await;
    let chat = stack.chat("a");
    chat.ask("$ echo work > report").await;
    docker(&["rm", "--force", &stack.sandbox.containers()[0]]);
    remove_volumes(&stack);
    assert_eq!(reason(chat.archive().await), "FILES_NOT_SAVED");
    eventually("the archive", async || chat.archive().await.ok()).await;
    assert_eq!(chat.fork_at(None).await.unwrap().sh("cat report").await, "work");
}

#[tokio::test]
async fn a_file_that_cannot_be_saved_is_named_affects_no_other_and_keeps_its_sandbox() {
    let sandbox = Launch::sandbox().flag("max-sandboxes", 1);
    let stack = Stack::of(Model::start(obey).await, sandbox, |launch| launch).await;
    let chat = stack.chat("a");
    let deep =
        "(mkdir deep; cd deep; d=$(printf %0200d 0); for _ in $(seq 70); do mkdir $d; cd $d; done)";
    let answer = chat.run(&format!("$ echo work > report; {deep}")).await.unwrap();
    assert!(!answer.success && answer.error.contains("/workspace/deep/"), "{answer:?}");
    assert_eq!(chat.fork_at(Some(1)).await.unwrap().sh("cat report").await, "work");
    chat.until_parked().await;
    assert_eq!(reason(chat.archive().await), "FILES_NOT_SAVED");
    chat.ask("$ rm -r deep").await;
    chat.archive().await.unwrap();
}

fn remove_volumes(stack: &Stack) {
    for volume in stack.sandbox.volumes() {
        docker(&["volume", "rm", &volume]);
    }
}
