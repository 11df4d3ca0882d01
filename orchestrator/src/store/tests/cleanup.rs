//! Tests that no sandbox or snapshot leaks.

use super::*;

pub async fn unused_sandboxes_and_snapshots_are_listed_for_removal(store: Store) {
    let mut lease = leased_session(&store, "a").await;
    let checkpoint = |(id, error): (&str, &str)| {
        let started = CheckpointStarted {
            snapshot_id: id.into(),
            snapshot_store_id: "store".into(),
            ..Default::default()
        };
        let finished = CheckpointFinished {
            snapshot_id: id.into(),
            error: error.into(),
            ..Default::default()
        };
        [Kind::CheckpointStarted(started), Kind::CheckpointFinished(finished)]
    };
    let released = |(id, reason): (&str, ReleaseReason)| {
        Kind::SandboxReleased(SandboxReleased {
            reason: reason.into(),
            node: "n".into(),
            sandbox_id: id.into(),
        })
    };
    let checkpoints = [("1", ""), ("2", ""), ("3", ""), ("4", "failed")].map(checkpoint).concat();
    let sandboxes =
        [("saved", ReleaseReason::Saved), ("lost", ReleaseReason::Abandoned)].map(released);
    let mut commit = commit_after(1, checkpoints.into_iter().chain(sandboxes));
    commit.summary.sandbox =
        Some(SessionSandbox { node: "n".into(), sandbox_id: "last".into(), running: true });
    store.log().commit(&mut lease, commit).await.unwrap();
    let listed = async || store.cleanup().pending_removals("", 9).await.unwrap();
    let names =
        |removals: Vec<Removal>| Vec::from_iter(removals.into_iter().map(|removal| removal.name));
    assert_eq!(names(listed().await), ["1", "4", "saved"]);
    assert!(
        store.cleanup().is_sandbox_claimed("last").await.unwrap()
            && !store.cleanup().is_sandbox_claimed("lost").await.unwrap()
    );

    for removal in listed().await {
        store.cleanup().finish_removal(removal).await.unwrap();
    }
    assert_eq!(store.sessions().delete(&lease.session).await.unwrap().len(), 4);
    assert_eq!(names(listed().await), ["2", "3", "last", "lost"]);
}

pub async fn a_checkpoint_counts_the_data_that_it_keeps_from_a_turns_progress(store: Store) {
    let mut lease = leased_session(&store, "a").await;
    let checkpoint =
        |(id, purpose, replaced, added_bytes): (&str, CheckpointPurpose, &str, i64)| {
            let started = CheckpointStarted { snapshot_id: id.into(), ..Default::default() };
            let finished = CheckpointFinished {
                snapshot_id: id.into(),
                purpose: purpose.into(),
                replaced_snapshot_id: replaced.into(),
                added_bytes,
                size_bytes: 90,
                ..Default::default()
            };
            [Kind::CheckpointStarted(started), Kind::CheckpointFinished(finished)]
        };
    // Together they pass the limit of 100 bytes.
    let checkpoints = [
        ("turn-1", CheckpointPurpose::Unspecified, "", 20),
        ("progress", CheckpointPurpose::Progress, "", 90),
        ("turn-2", CheckpointPurpose::Unspecified, "progress", 0),
    ];
    let commit = commit_after(1, checkpoints.map(checkpoint).concat());
    store.log().commit(&mut lease, commit).await.unwrap();
    let kept = store.checkpoints().kept(&lease.session.id).await.unwrap();
    assert_eq!(kept, ["turn-2".into()].into());
}

pub async fn a_turns_progress_takes_the_place_of_no_other_checkpoint(store: Store) {
    let mut lease = leased_session(&store, "a").await;
    let checkpoint = |(id, purpose, replaced): (&str, CheckpointPurpose, &str)| {
        let started = CheckpointStarted { snapshot_id: id.into(), ..Default::default() };
        let finished = CheckpointFinished {
            snapshot_id: id.into(),
            purpose: purpose.into(),
            replaced_snapshot_id: replaced.into(),
            ..Default::default()
        };
        [Kind::CheckpointStarted(started), Kind::CheckpointFinished(finished)]
    };
    let checkpoints = [
        ("turn-1", CheckpointPurpose::Unspecified, ""),
        ("early", CheckpointPurpose::Progress, ""),
        ("late", CheckpointPurpose::Progress, "early"),
        ("turn-2", CheckpointPurpose::Unspecified, "late"),
    ];
    store
        .log()
        .commit(&mut lease, commit_after(1, checkpoints.map(checkpoint).concat()))
        .await
        .unwrap();
    let kept = store.checkpoints().kept(&lease.session.id).await.unwrap();
    assert_eq!(kept, ["turn-1".into(), "turn-2".into()].into());
    let removals = store.cleanup().pending_removals("", 9).await.unwrap();
    assert_eq!(Vec::from_iter(removals.into_iter().map(|it| it.name)), ["early", "late"]);
}
