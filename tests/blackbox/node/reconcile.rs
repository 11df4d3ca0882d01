//! Tests how the service reconciles its records with the engine after a crash or a loss.

use std::process::Command;

use berth_api::sandbox::v1::{self as pb, BootCause};
use berth_tests::{Launch, docker, eventually, reason, run};

use super::network::OwnNetwork;
use super::{node, nothing_is_left, sweeping, wait_for_sweep};

#[tokio::test]
async fn after_kill_9_the_shell_and_its_running_command_are_adopted() {
    let mut service = sweeping().start().await;
    let sandbox = service.sandbox("a").create().await;
    let before = sandbox.get().await;
    let command = "KEPT=yes; echo x >> f; until [ -e go ]; do sleep 0.05; done; wc -l < f";
    let long = pb::ExecRequest {
        command: command.into(),
        execution_id: "long".into(),
        ..Default::default()
    };
    let beside = |command: &str| pb::ExecRequest {
        command: command.into(),
        shell: "side".into(),
        ..Default::default()
    };
    tokio::select! {
        early = sandbox.try_exec(long.clone()) => panic!("ended early: {early:?}"),
        _ = sandbox.try_exec(beside("until [ -e f ]; do sleep 0.05; done")) => {}
    }
    service.restart().await;
    wait_for_sweep(&service).await;

    let sandbox = service.sandbox("a");
    sandbox.try_exec(beside("touch go")).await.unwrap();
    assert_eq!(sandbox.try_exec(long).await.unwrap().stdout, "1\n");
    assert_eq!(sandbox.sh("echo $KEPT").await, "yes");
    assert_eq!(sandbox.get().await, before);
}

#[tokio::test]
async fn a_sandbox_whose_container_is_lost_restarts_and_reports_what_it_lost() {
    let mut service = Launch::sandbox().start().await;
    service.sandbox("a").create().await.sh("echo kept > f").await;
    for mishap in [&["rm", "--force"][..], &["restart"], &["kill"]] {
        let boot_id = service.sandbox("a").get().await.boot_id;
        service.kill();
        docker(&[mishap, &[&service.containers()[0]]].concat());
        service.restart().await;

        let sandbox = service.sandbox("a");
        let stale = pb::ExecRequest { command: "rm f".into(), boot_id, ..Default::default() };
        assert_eq!(reason(sandbox.try_exec(stale).await), "BOOT_MISMATCH", "{mishap:?}");
        let after = sandbox.exec("cat f").await;
        assert_eq!((&*after.stdout, after.shell_restarted), ("kept\n", true), "{mishap:?}");
        assert_eq!(sandbox.get().await.boot_cause(), BootCause::Reset);
    }

    let sandbox = service.sandbox("a");
    docker(&["rm", "--force", &service.containers()[0]]);
    service.wait_for_log("lost a sandbox's guest").await;
    service.volumes().iter().for_each(|volume| drop(docker(&["volume", "rm", volume])));
    assert_eq!(sandbox.sh("ls").await, "");
    assert_eq!(sandbox.get().await.boot_cause(), BootCause::FilesLost);
}

#[tokio::test]
async fn a_loss_of_files_is_remembered_if_the_start_that_finds_it_fails() {
    let own = OwnNetwork::create();
    let mut service = own.allowed().start().await;
    let network = Some(pb::Network { mode: pb::NetworkMode::Open.into(), ..Default::default() });
    let open = pb::CreateSandboxRequest { network, ..Default::default() };
    service.sandbox("a").create_with(open).await.park().await;
    service.volumes().iter().for_each(|volume| drop(docker(&["volume", "rm", volume])));

    // The engine creates the container and new volumes, but cannot start the container.
    service.set_flag("open-network", berth_tests::unique_name());
    service.restart().await;
    assert_eq!(reason(service.sandbox("a").try_create(Default::default()).await), "ENGINE_REFUSED");
    assert_eq!(service.volumes().len(), 2);

    service.set_flag("open-network", &own.0);
    service.restart().await;
    let sandbox = service.sandbox("a").create().await;
    assert_eq!(sandbox.get().await.boot_cause(), BootCause::FilesLost);
    sandbox.park().await;
    sandbox.sh("true").await;
    assert_eq!(sandbox.get().await.boot_cause(), BootCause::Woken);
}

#[tokio::test]
async fn restoring_a_backup_loses_containers_but_no_files_until_the_quarantine_ends() {
    let mut service = sweeping().flag("warm", 1).start().await;
    let neighbour = Launch::sandbox().start().await;
    let theirs = neighbour.sandbox("a").create().await;
    theirs.sh("KEPT=yes").await;
    eventually("a spare", async || (node(&service).await.warm_containers == 1).then_some(())).await;

    // In the backup, that container is still in the warm pool.
    let (data, copies) = (service.data_dir().to_owned(), tempfile::tempdir().unwrap());
    let back_up = |name| run(Command::new("cp").arg("-a").arg(&data).arg(copies.path().join(name)));
    let put_back = |name| {
        std::fs::remove_dir_all(data.join("sandboxes")).unwrap();
        run(Command::new("cp").arg("-aT").arg(copies.path().join(name)).arg(&data))
    };
    back_up("early");
    service.sandbox("a").create().await.sh("echo precious > f").await;
    wait_for_sweep(&service).await;
    service.kill();
    back_up("late");

    put_back("early");
    service.set_flag("warm", 0);
    service.restart().await;
    eventually("the orphan to go", async || service.containers().is_empty().then_some(())).await;
    wait_for_sweep(&service).await;
    assert_eq!(service.volumes().len(), 2);

    service.kill();
    put_back("late");
    service.restart().await;
    assert_eq!(service.sandbox("a").sh("cat f").await, "precious");

    service.kill();
    put_back("early");
    service.set_flag("quarantine", "1s");
    service.restart().await;
    nothing_is_left(&service).await;
    assert_eq!(theirs.sh("echo $KEPT").await, "yes");
}

#[tokio::test]
async fn a_recent_orphan_is_kept_and_an_old_one_is_removed_at_startup() {
    let mut service = sweeping().flag("orphan-grace", "1h").start().await;
    let label = format!("--label=berth.instance={}", service.instance());
    docker(&["create", &label, "--memory=32m", "--pids-limit=16", "berth-test-busybox"]);
    wait_for_sweep(&service).await;
    assert_eq!(service.containers().len(), 1);

    service.set_flag("orphan-grace", "0s");
    service.set_flag("sweep-interval", "1h");
    service.restart().await;
    nothing_is_left(&service).await;
}
