//! Tests that an image is taken as it is: its users, folders, variables and start-up files.

use super::*;

const ALPINE: &str = "berth-test-alpine";

#[tokio::test]
async fn shells_and_python_get_what_the_start_up_files_define_and_nothing_else_of_theirs() {
    let create = request!(CreateSandboxRequest {
        image: "berth-test-swe",
        user: "root",
        workdir: "/testbed"
    });
    let it = Fixture::with(Launch::sandbox(), create).await;
    let python = "/opt/miniconda3/envs/testbed/bin/python3";
    let shown = it.sh("pwd; command -v python3; type -t conda; type -t rm; echo ${-//[^i]}").await;
    assert_eq!(shown, format!("/testbed\n{python}\nfunction\nfile\n\n"));
    assert_eq!(it.py("import sys; print(sys.executable, end='')").await.stdout, python);
    let alone = request!(ExecRequest { command: "type -t conda", user: "root" });
    assert_eq!(it.exec(alone).await.stdout, "function\n");
    let job = request!(StartProcessRequest { command: "type -t conda >/tmp/job", shell: "new" });
    it.api().start_process(job).await.unwrap();
    it.until("grep function /tmp/job").await;
    let file = it.api().read_file(request!(ReadFileRequest { path: "NEWS" })).await.unwrap();
    assert_eq!(file.into_inner().data, "Old\n");
}

#[tokio::test]
async fn a_one_shot_command_gets_the_start_up_files_of_its_own_user() {
    let it = Fixture::start().await;
    it.sh("echo 'export WHO=user' >>~/.bashrc").await;
    let run = async |user: &str, command: &str| {
        it.exec(request!(ExecRequest { command: command, user: user })).await.stdout
    };
    run(
        "root",
        "useradd -m dev; for h in /root ~dev; do echo \"who() { echo $h; }\" >>$h/.bashrc; done",
    )
    .await;
    for (user, expected) in [("root", "/root\n\n"), ("dev", "/home/dev\n\n"), ("user", "user\n")] {
        assert_eq!(run(user, "who; echo $WHO").await, expected, "{user}");
    }
}

#[tokio::test]
async fn a_setup_is_refused_if_a_volume_of_its_image_would_swallow_its_work() {
    let service = Launch::sandbox().start().await;
    let with = |script: &str| {
        let setup = Some(Setup { script: script.into(), ..Default::default() });
        request!(CreateSandboxRequest { image: "berth-test-terminal", setup: setup })
    };
    for script in ["mkdir /data/new", "echo more >>/data/seed", "rm /data/seed"] {
        let refusal = service.sandbox("a").try_create(with(script)).await.unwrap_err();
        assert!(refusal.message().contains("changed /data, a VOLUME"), "{refusal}");
    }
    let sandbox = service.sandbox("a").create_with(with("cp /data/seed /opt")).await;
    assert_eq!(sandbox.sh("cat /data/seed /opt/seed").await, "seed\nseed");
}

#[tokio::test]
async fn the_images_variables_outlast_its_profile_and_a_user_needs_no_home() {
    let variables = [("FROM_PROFILE".into(), "chosen".into())];
    let create =
        request!(CreateSandboxRequest { image: ALPINE, user: "guest", workdir: "/srv/project" });
    let it = Fixture::with(Launch::sandbox(), create.clone()).await;
    let show = "tool; echo $STAGE $FROM_PROFILE $PAGER $(id -u):$(id -g) $HOME; touch ~/a; echo >>greet.sh";
    assert_eq!(it.sh(show).await, "tool\nimage yes cat 405:100 /home/user\n");
    let refusal = it.api().run_python(request!(RunPythonRequest { code: "1" })).await.unwrap_err();
    assert!(refusal.message().starts_with("the image has no python3"), "{refusal}");

    let numbered = CreateSandboxRequest {
        user: "4242".into(),
        workdir: "/new/folder".into(),
        variables: variables.into(),
        ..create.clone()
    };
    let other = it.service.sandbox("other").create_with(numbered).await;
    assert_eq!(
        other.sh("touch a; echo $PWD $(id -un) $FROM_PROFILE").await,
        "/new/folder user chosen"
    );
    for (field, request) in [
        ("user", CreateSandboxRequest { user: "stranger".into(), ..create.clone() }),
        ("workdir", CreateSandboxRequest { workdir: "/etc/passwd".into(), ..create }),
        ("workdir", request!(CreateSandboxRequest { workdir: "/root" })),
        ("workdir", request!(CreateSandboxRequest { workdir: "/root/repo" })),
    ] {
        let refusal = it.service.sandbox("wrong").try_create(request).await.unwrap_err();
        assert_eq!(status::field(&refusal).as_deref(), Some(field), "{refusal}");
    }
}

#[tokio::test]
async fn a_start_up_files_function_has_the_variables_and_patterns_that_it_needs() {
    let it = Fixture::start().await;
    let data = "own=private; list=(a 'b c'); export SHARED=file; umask 002; shopt -s extglob
        tool() { case $1 in +([0-9])) echo $own ${list[1]} $SHARED $(umask);; esac; }";
    it.api()
        .write_file(request!(WriteFileRequest { path: "~/.bashrc", data: data }))
        .await
        .unwrap();
    let shell = request!(ExecRequest { command: "tool 12", restart: true });
    assert_eq!(it.exec(shell).await.stdout, "private b c file 0002\n");
    let env = [("own".into(), "given".into()), ("SHARED".into(), "given".into())];
    let alone = request!(ExecRequest { command: "tool 12", env: env });
    assert_eq!(it.exec(alone).await.stdout, "given b c given 0002\n");
}

#[tokio::test]
async fn a_new_shell_reads_changed_start_up_files_and_survives_broken_ones() {
    let it = Fixture::start().await;
    let write = async |text: &'static str| {
        it.api()
            .write_file(request!(WriteFileRequest { path: "~/.bashrc", data: text }))
            .await
            .unwrap()
    };
    write("set -e; cd /tmp; export MARK=one").await;
    assert_eq!(it.sh("false; echo $PWD $MARK").await, "/workspace one\n");
    write("export MARK=two; exit").await;
    let result = it.exec(request!(ExecRequest { command: "echo [$MARK]", shell: "new" })).await;
    assert!(result.stdout == "[]\n" && result.stderr.contains("start-up files"), "{result:?}");
    write("touch /tmp/hung; sleep 1000").await;
    let hung = request!(ExecRequest { command: "true", restart: true, execution_id: "hung" });
    let cancel = async {
        let stat =
            async || it.api().stat_file(request!(StatFileRequest { path: "/tmp/hung" })).await;
        eventually("the file to be read", async || stat().await.ok()).await;
        it.api().cancel_execution(request!(CancelExecutionRequest { execution_id: "hung" })).await
    };
    assert!(tokio::join!(it.exec(hung), cancel).0.cancelled);
    let find = request!(ExecRequest { argv: ["pgrep".into(), "sleep".into()] });
    eventually("it to end", async || it.exec(find.clone()).await.stdout.is_empty().then_some(()))
        .await;
}

#[tokio::test]
async fn what_a_setup_puts_in_the_volumes_is_the_users_and_stays_deleted() {
    let script = "echo given >/workspace/file; echo 'export MARK=home' >/home/user/.profile
        printf '#!/bin/sh\\nexit 86\\n' >/bin/python3; chmod +x /bin/python3";
    let setup = Setup { script: script.into(), ..Default::default() };
    let it = Fixture::with(
        Launch::sandbox(),
        request!(CreateSandboxRequest { image: ALPINE, setup: setup }),
    )
    .await;
    assert_eq!(it.sh("echo $MARK >>file; cat file; rm file").await, "given\nhome\n");
    let refusal = it.api().run_python(request!(RunPythonRequest { code: "1" })).await.unwrap_err();
    assert!(refusal.message().starts_with("cells need Python 3.8"), "{refusal}");
    it.service.sandbox(ID).park().await;
    assert_eq!(it.run("ls -A").await.stdout, "");
}
