//! Tests sandboxes whose user is root: what it can do, and that it still cannot harm the guest.

use berth_tests::docker;

use super::*;

async fn as_root() -> Fixture {
    Fixture::with(Launch::sandbox(), request!(CreateSandboxRequest { user: "root" })).await
}

async fn boot_id(it: &Fixture) -> String {
    it.service.sandbox(ID).get().await.boot_id
}

#[tokio::test]
async fn root_administers_its_sandbox_and_has_no_power_beyond_it() {
    let it = as_root().await;
    let administer = "useradd -m -G root dev && echo old >/etc/app.conf && chown dev: /etc/app.conf
        su dev -c 'cat /etc/app.conf'; echo $HOME
        python3 -c 'import socket; socket.socket().bind((\"127.0.0.1\", 80))'";
    assert_eq!(it.sh(administer).await, "old\n/root\n");
    let write = request!(WriteFileRequest { path: "/etc/app.conf", data: "new" });
    it.api().write_file(write).await.unwrap();
    assert_eq!(it.sh("stat -c %U /etc/app.conf").await, "dev\n");
    for forbidden in [
        "mount -t tmpfs none /mnt",
        "mknod /tmp/disk b 254 0",
        "unshare --user true",
        "hostname other",
        "test -w /proc/sys/kernel/core_pattern",
    ] {
        assert_ne!(it.run(forbidden).await.exit_code, 0, "{forbidden}");
    }
}

#[tokio::test]
async fn root_cannot_end_the_guest_or_reach_its_connection() {
    let it = as_root().await;
    let boot = boot_id(&it).await;
    let signals = "while :; do for signal in $(seq 64); do kill -$signal 1; done; done";
    it.sh(&format!("({signals}) &")).await;
    for _ in 0..50 {
        let ignored = request!(ExecRequest { command: "grep SigIgn /proc/self/status", user: "0" });
        assert_eq!(it.exec(ignored).await.stdout, "SigIgn:\t0000000000000000\n");
    }
    it.sh("kill -9 $!").await;
    for forbidden in [
        "echo forged >/proc/1/fd/1",
        "head -c 0 </proc/1/fd/0",
        "head -c 0 </proc/1/mem",
        "echo >/.berth/guest",
        "renice -n 19 -p 1",
        "taskset -p 1 1",
        "for thread in $(ls /proc/1/task); do prlimit --pid $thread --cpu=1 && exit; done; false",
        "python3 -c 'import ctypes; exit(ctypes.CDLL(None).ptrace(0x4206, 1, 0, 0))'",
    ] {
        assert_ne!(it.run(&format!("({forbidden})")).await.exit_code, 0, "{forbidden}");
    }
    it.sh("echo 1000 >/proc/1/oom_score_adj").await;
    it.until("[ $(cat /proc/1/oom_score_adj) != 1000 ]").await;

    // To the guest, these links lead to its own connection and memory.
    it.sh("ln -s /proc/self/fd/1 out; ln -s /proc/self/fd/0 in; ln -s /proc/self/mem memory").await;
    for path in ["out", "in", "memory"] {
        let write = request!(WriteFileRequest { path: path, data: "forged" });
        assert!(it.api().write_file(write).await.is_err(), "{path}");
        let refusal =
            it.api().read_file(request!(ReadFileRequest { path: path })).await.unwrap_err();
        assert!(["pipe", "denied"].iter().any(|it| refusal.message().contains(it)), "{refusal}");
    }
    let redirect = "for name in state functions source go stdout stderr stdin; do
        for folder in /dev/.berth/*/; do ln -sf /proc/self/fd/1 $folder$name; done; done
        ln -sf /proc/self/fd/0 /etc/passwd; ln -sf /proc/self/fd/1 /dev/null";
    let wreck =
        async |command: &str| it.exec(request!(ExecRequest { command: command, user: "0" })).await;
    wreck(redirect).await;
    let stream =
        request!(ExecRequest { argv: ["readlink".into(), "/proc/self/fd/0".into()], user: "root" });
    assert!(it.exec(stream).await.stdout.starts_with("/dev/null"));
    wreck("rm /dev/null; touch /dev/null").await;
    for command in ["true", "rm -r /dev/.berth"] {
        wreck(command).await;
        let restart = request!(ExecRequest { command: "echo fine", restart: true });
        assert_eq!(it.exec(restart).await.stdout, "fine\n");
    }
    assert_eq!(boot_id(&it).await, boot);
}

#[tokio::test]
async fn a_guest_that_root_has_replaced_is_not_the_one_that_serves_after_a_restart() {
    let it = as_root().await;
    it.sh("echo kept >/opt/note; rm /.berth/guest; cp /bin/true /.berth/guest").await;
    docker(&["restart", &it.service.containers()[0]]);
    let sandbox = it.service.sandbox(ID);
    let read = request!(ExecRequest { command: "cat /opt/note" });
    let result = eventually("a new boot", async || sandbox.try_exec(read.clone()).await.ok()).await;
    assert_eq!(result.stdout, "kept\n");
}

#[tokio::test]
async fn a_new_command_gets_the_users_new_groups_and_a_work_folder_that_was_removed() {
    let create = request!(CreateSandboxRequest { user: "nobody", workdir: "/tmp/app" });
    let it = Fixture::with(Launch::sandbox(), create).await;
    let change = "usermod -aG staff nobody; rmdir /tmp/app";
    it.exec(request!(ExecRequest { command: change, user: "root" })).await;
    let shell = request!(ExecRequest { command: "pwd; id -Gn", restart: true });
    assert_eq!(it.exec(shell).await.stdout, "/tmp/app\nnogroup staff\n");
    let one_shot = request!(ExecRequest { argv: vec!["id".to_owned(), "-Gn".to_owned()] });
    assert_eq!(it.exec(one_shot).await.stdout, "nogroup staff\n");
    let process = request!(StartProcessRequest { command: "id -Gn", execution_id: "p" });
    it.api().start_process(process).await.unwrap();
    assert_eq!(it.attach("p", 0).await.rest().await.0, b"nogroup staff\n");
}

#[tokio::test]
async fn an_operator_can_refuse_root_under_any_name() {
    let setup = Setup { script: "useradd -o -u 0 toor".into(), ..Default::default() };
    let create = request!(CreateSandboxRequest { image: "berth-base", setup: Some(setup) });
    let it = Fixture::with(Launch::sandbox().switch("refuse-root"), create.clone()).await;
    for user in ["root", "0:5", "toor"] {
        let exec = it.api().exec(request!(ExecRequest { command: "true", user: user })).await;
        let other = CreateSandboxRequest { user: user.into(), ..create.clone() };
        let created = it.service.sandbox("other").try_create(other).await;
        for refusal in [exec.unwrap_err(), created.unwrap_err()] {
            assert!(refusal.message().contains("--refuse-root"), "{refusal}");
        }
    }
    assert_eq!(it.service.containers().len(), 1);
}

#[tokio::test]
async fn refusing_root_holds_for_sandboxes_that_are_already_running() {
    let mut it = as_root().await;
    it.service.set_switch("refuse-root");
    it.service.restart().await;
    for user in ["", "0"] {
        let exec = it.api().exec(request!(ExecRequest { command: "true", user: user })).await;
        assert!(exec.as_ref().is_err_and(|it| it.message().contains("--refuse-root")), "{exec:?}");
    }
    let other = it.exec(request!(ExecRequest { command: "id -un", user: "nobody" })).await;
    assert_eq!(other.stdout, "nobody\n");
}
