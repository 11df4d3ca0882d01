//! Tests `berth cp`, `berth exec` and `--file`.

use std::{
    fs,
    io::Read,
    os::unix::fs::PermissionsExt,
    process::{Child, Stdio},
};

use berth_tests::{Signal, eventually, model::Model};
use nix::unistd::Pid;

use super::{User, obedient};

#[tokio::test]
async fn cp_places_things_as_cp_does_in_both_directions() {
    let model = Model::start(obedient).await;
    let user = User::with_sandbox(&model).await;
    user.ok("run -s s hello").await;
    let mut random = fastrand::Rng::with_seed(1);
    let big: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(5 << 20).collect();
    user.write("big", &big);
    user.write("src/a b/é.sh", "#!/bin/sh\necho ran\n");
    fs::set_permissions(user.path("src/a b/é.sh"), fs::Permissions::from_mode(0o755)).unwrap();
    for line in
        ["big s:", "big s:new/renamed", "src s:code", "src s:/workspace/code", "src/. s:flat/"]
    {
        user.ok(&format!("cp {line}")).await;
    }
    let found = user.ok("exec s 'find . -type f -user user | sort; code/a?b/*.sh'").await;
    let expected =
        "./big\n./code/a b/é.sh\n./code/src/a b/é.sh\n./flat/a b/é.sh\n./new/renamed\nran\n";
    assert_eq!(found, expected);

    for line in ["s:new/renamed back", "s:code out", "s:flat out", "s:flat/. .", "s: all"] {
        user.ok(&format!("cp {line}")).await;
    }
    assert!(fs::read(user.path("back")).unwrap() == big);
    for path in ["out/src/a b/é.sh", "out/flat/a b/é.sh", "a b/é.sh", "all/flat/a b/é.sh"] {
        assert_eq!(user.path(path).metadata().unwrap().permissions().mode() & 0o777, 0o755);
    }

    user.ok("exec s 'mkdir links; cd links; touch file; ln -s file in; ln -s ../.. out'").await;
    user.berth("cp s:links .").await.exited(0).said("left out out");
    assert!(user.path("links/in").is_symlink() && !user.path("links/out").is_symlink());
    for (line, expected) in [
        ("s:missing back", "missing"),
        ("s:code back", "in the way of a folder"),
        ("big s:/etc/", "denied"),
        ("big nobody:", "nobody"),
        ("big back", "SESSION:PATH"),
    ] {
        user.berth(&format!("cp {line}")).await.exited(1).said(expected);
    }

    user.ok("exec s truncate -s 1G /workspace/large").await;
    let copy = user.start("cp s:large back");
    let has_scratch = || {
        let mut entries = fs::read_dir(user.path(".")).unwrap();
        entries.any(|it| it.unwrap().file_name().to_string_lossy().starts_with(".berth-"))
    };
    eventually("the download to begin", async || has_scratch().then_some(())).await;
    copy.ctrl_c();
    copy.finish().await.exited(130);
    assert!(!has_scratch());
    let killed = user.start("cp s:large back");
    eventually("the download to begin", async || has_scratch().then_some(())).await;
    drop(killed);
    eventually("its folder to go", async || (!has_scratch()).then_some(())).await;
    assert!(fs::read(user.path("back")).unwrap() == big);
}

#[tokio::test]
async fn exec_passes_on_arguments_input_output_and_the_exit_code() {
    let model = Model::start(obedient).await;
    let user = User::with_sandbox(&model).await;
    user.ok("run -s s '$ cd /tmp; echo kept >/workspace/note'").await;
    let outcome = user.berth(r#"exec s 'cat note; printf "\033\r"; echo oops >&2; exit 7'"#).await;
    assert_eq!(outcome.exited(7).said("oops\n").stdout, "kept\n\x1b\r");
    assert_eq!(user.ok("exec s printf '%s|' -l 'a  b' '$HOME; *'").await, "-l|a  b|$HOME; *|");
    let mut upper = user.start("exec -i s tr a-z A-Z");
    upper.types("quiet");
    assert_eq!(upper.finish().await.exited(0).stdout, "QUIET");
    user.berth("exec --timeout 100ms s sleep 600").await.exited(124).said("--timeout");
    user.berth("exec nobody true").await.exited(125).said("nobody");

    let mut sleeper = user.start("exec s 'echo asleep >&2; sleep 601'");
    sleeper.shows("asleep").await;
    sleeper.ctrl_c();
    sleeper.finish().await.exited(130);
    eventually("the command to be killed", async || {
        (user.berth("exec s pgrep -x sleep").await.code == 1).then_some(())
    })
    .await;
}

/// Starts `berth` with pipes for its output, and reads one byte of that.
fn paused(user: &User, line: &str) -> Child {
    let mut child =
        user.command(line).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    child
}

#[tokio::test(flavor = "multi_thread")]
async fn exec_loses_no_output_to_a_slow_reader_and_blocks_no_other_command() {
    let model = Model::start(obedient).await;
    let user = User::with_sandbox(&model).await;
    user.ok("run -s s hello").await;
    let numbers: String = (1..=2_000_000).map(|n| format!("{n}\n")).collect();
    // The first byte is read before the error output can fill its pipe.
    let both = "echo; until [ -e /tmp/go ]; do sleep 0.01; done; \
                seq 2000000 >&2 & seq 2000000; wait; touch finished";
    let slow = paused(&user, &format!("exec --timeout 12s s '{both}'"));
    user.ok("run -s s '$ touch /tmp/go'").await;

    assert!(user.ok("run -s s '$ echo the agent works'").await.contains("the agent works"));
    // The delay is longer than the timeout, and longer than the guest waits for a client that is
    // only watching.
    assert_eq!(user.ok("exec s 'sleep 12; ls'").await, "");
    let output = slow.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(0));
    assert!(output.stdout == numbers.as_bytes() && output.stderr == numbers.as_bytes());

    let mut endless = paused(&user, "exec s yes");
    user.ok("exec s pgrep -x yes").await;
    nix::sys::signal::kill(Pid::from_raw(endless.id().cast_signed()), Signal::SIGINT).unwrap();
    let status = eventually("Ctrl-C to end it", async || endless.try_wait().unwrap()).await;
    assert_eq!(status.code(), Some(130));
}

#[tokio::test]
async fn an_interrupted_cp_leaves_the_old_file_and_a_changing_file_affects_no_other() {
    let model = Model::start(obedient).await;
    let user = User::with_sandbox(&model).await;
    user.ok("run -s s '$ mkdir data; echo precious > data/db'").await;
    for name in ["data/db", "data/vanishes", "data/z"] {
        user.write(name, "last");
    }
    let db = fs::File::options().write(true).open(user.path("data/db")).unwrap();
    db.set_len(2 << 30).unwrap();
    user.ok(&format!("exec s '{}'", crate::guest::watch_drafts("data"))).await;
    let begun = "exec s 'until grep -q w$ /tmp/drafts; do sleep 0.01; done'";
    for line in ["cp data/db s:data/db", "cp data s:"] {
        let copy = user.start(line);
        user.ok(begun).await;
        drop(copy);
        let settled = "exec s 'until grep -q c$ /tmp/drafts; do sleep 0.01; done; cat data/db'";
        assert_eq!(user.ok(settled).await, "precious\n");
    }

    db.set_len(64 << 20).unwrap();
    // A frozen server stops the copy in the middle of the file.
    user.server.freeze();
    let copy = user.start("cp data s:./");
    let descriptors = format!("/proc/{}/fd", copy.child.id());
    let is_db = |it: fs::DirEntry| it.path().read_link().is_ok_and(|to| to.ends_with("data/db"));
    let is_read = || {
        let mut open = fs::read_dir(&descriptors).unwrap().flatten();
        open.any(is_db) && bytes_read(copy.child.id()) > 512 << 10
    };
    eventually("the file to be read", async || is_read().then_some(())).await;
    db.set_len(4).unwrap();
    fs::remove_file(user.path("data/vanishes")).unwrap();
    user.server.thaw();
    copy.finish().await.exited(0).said("data/db changed").said("data/vanishes was left out");
    assert_eq!(user.ok("exec s 'ls -A data; cat data/*'").await, "db\nz\nlastlast");
}

fn bytes_read(pid: u32) -> u64 {
    let counts = fs::read_to_string(format!("/proc/{pid}/io")).unwrap();
    counts.split_whitespace().nth(1).unwrap().parse().unwrap()
}

#[tokio::test]
async fn cp_copies_every_readable_file_and_fails_for_the_rest() {
    let model = Model::start(obedient).await;
    let user = User::with_sandbox(&model).await;
    user.ok("run -s s '$ mkdir -p out/closed; cd out; touch a locked z; mkfifo pipe'").await;
    user.ok("exec s chmod 0 out/locked out/closed").await;
    user.write("out/locked", "old");
    let outcome = user.berth("cp s:out .").await.exited(1).said("out/locked was left out");
    outcome.said("out/pipe was left out").said("cannot read /workspace/out/closed and 1 more");
    assert!(user.path("out/a").exists() && user.path("out/z").exists());
    assert_eq!(fs::read_to_string(user.path("out/locked")).unwrap(), "old");
}

#[tokio::test]
async fn the_file_flag_skips_what_git_ignores_and_says_so() {
    let model = Model::start(obedient).await;
    let user = User::with_sandbox(&model).await;
    for name in ["app/.env", "app/main.c", "app/build/out"] {
        user.write(name, "x");
    }
    user.write("app/.gitignore", ".env\nbuild/\n");
    let list = "'$ echo $(find . -type f | sort)'";
    let outcome = user.berth(&format!("run -s s --file app {list}")).await.exited(0);
    let outcome = outcome.said("what git ignores: .env, build/; --no-ignore");
    assert_eq!(outcome.stdout, "Result: ./app/.gitignore ./app/main.c\n");
    assert_eq!(user.ok(&format!("run --file app/.env {list}")).await, "Result: ./.env\n");

    let all = "Result: ./app/.env ./app/.gitignore ./app/build/out ./app/main.c\n";
    assert_eq!(user.ok(&format!("run --no-ignore --file app {list}")).await, all);
    user.ok("cp app s:").await;
    assert_eq!(user.ok(&format!("run -s s {list}")).await, all);
}

#[tokio::test]
async fn sending_files_again_says_which_were_replaced_and_how_to_get_them_back() {
    let model = Model::start(obedient).await;
    let user = User::with_sandbox(&model).await;
    user.write("p/calc.py", "a-b");
    user.write("p/same", "same");
    let first = user.berth("run -s rs --file p/. '$ sed -i s/a-b/a+b/ calc.py'").await.exited(0);
    assert!(!first.stderr.contains("replaced"), "{first:?}");
    let again = user.berth("run -s rs --file p/. '$ cat calc.py'").await.exited(0);
    again.said("different calc.py; `berth sessions fork rs --turn 1`");
    let fork = user.ok("sessions fork rs --turn 1").await;
    assert_eq!(user.ok(&format!("exec {} cat calc.py", fork.trim())).await, "a+b");
}

#[tokio::test]
async fn a_conflict_between_a_file_and_a_folder_affects_no_other_file_in_either_direction() {
    let model = Model::start(obedient).await;
    let user = User::with_sandbox(&model).await;
    user.ok("run -s c '$ mkdir -p k/n; touch k/m k/n/kept; echo there | tee k/b k/y'").await;
    for name in ["k/a", "k/m/inner", "k/n", "k/z"] {
        user.write(name, "here");
    }
    let up = user.berth("cp k c:").await.exited(1).said("k/m is in the way of a folder");
    up.said("2 more could not be written; everything else was copied");
    assert_eq!(user.ok("exec c 'cat k/a k/m k/n/kept k/z'").await, "herehere");

    let down = user.berth("cp c:k .").await.exited(1).said("is in the way of");
    down.said("1 more could not be written; everything else was copied");
    let read = |name| fs::read_to_string(user.path(name)).unwrap();
    assert_eq!(
        ["k/b", "k/m/inner", "k/n", "k/y"].map(read),
        ["there\n", "here", "here", "there\n"]
    );
}
