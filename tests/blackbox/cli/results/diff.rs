use berth_tests::{
    Launch, Postgres, eventually,
    model::{Barrier, Model, Reply},
};

use super::GIT;
use crate::{
    cli::{User, obedient},
    sessions::snapshots,
};

/// Prints a digest of every name, type, content and permission to execute.
const DIGEST: &str = "{ find . -name .git -prune -o -type l -printf '%p %l\\0' -o -type f -perm -100 \
    -print0 | LC_ALL=C sort -z; find . -name .git -prune -o -type f -print0 | LC_ALL=C sort -z \
    | xargs -0 sha256sum; } | sha256sum";

impl User {
    /// Applies the session's patch to a copy of `folder`, and checks that the copy then equals the
    /// workspace.
    async fn assert_patch_applies(&self, session: &str, folder: &str) {
        let mut diff = self.command(&format!("diff {session}"));
        let output = diff.output().unwrap();
        assert!(output.status.success(), "{output:?}");
        self.write("work.patch", output.stdout);
        let apply = format!("rm -rf copy; cp -a {folder} copy; cd copy; git apply ../work.patch");
        let local = self.sh(&format!("{apply}; {DIGEST}"));
        let exec = format!("exec {session} {}", shlex::try_quote(DIGEST).unwrap());
        assert_eq!(local, self.ok(&exec).await.trim());
    }

    /// The paths in a patch.
    async fn changed(&self, arguments: &str) -> Vec<String> {
        let patch = self.ok(&format!("diff {arguments}")).await;
        let headers = patch.lines().filter_map(|line| line.strip_prefix("diff --git a/"));
        headers.map(|names| names.split(' ').next().unwrap().into()).collect()
    }
}

#[tokio::test]
async fn every_kind_of_change_to_a_plain_folder_applies() {
    let model = Model::start(obedient).await;
    let user = User::with_sandbox(&model).await;
    user.sh(r#"mkdir -p p/was_folder; cd p; printf 'a\r\nb\r\n' >crlf; printf 'x\0y' >bin
        touch gone empty was_file was_folder/f; echo same >mode; echo 1 >touched; ln -s crlf link
        echo 1 >to_link; echo 1 >"$(printf 'latin\351')"; echo 1 >one; ln one two"#);
    let script = r#"printf 'a\r\nc' >crlf; head -c 3000000 /dev/urandom >>bin; rm gone was_file; \
        echo 1 >empty; touch touched 'new empty'; chmod +x mode; ln -sf bin link; ln -sf /etc to_link; \
        rm -r was_folder; echo 1 >was_folder; mkdir was_file; echo 2 >was_file/f; echo 2 >>one; \
        echo 2 >>"$(printf 'latin\351')"; echo 1 >"$(printf 'a\nb "é')"; \
        truncate -s 3M sparse; echo end >>sparse; ln sparse hard"#;
    user.turn("-s s -f p/.", &script.replace("\\\n", ""), 0).await;
    user.assert_patch_applies("s", "p").await;
    assert!(!user.changed("s").await.contains(&"touched".into()));
}

#[tokio::test]
async fn an_uploaded_repository_gives_only_the_agents_work_even_after_commits_and_nesting() {
    let model = Model::start(obedient).await;
    let user = User::with_sandbox(&model).await;
    user.sh(&format!(
        "git init -q p; cd p; echo 1 | tee a mine tracked.log; echo '*.log' >.gitignore
         git add -f .; {GIT} commit -qm One; echo 2 >>mine; echo 1 >untracked"
    ));
    let script = format!(
        "echo 2 | tee -a a tracked.log; {GIT} commit -qam Two; git init -q tool; echo 1 >tool/own.log"
    );
    user.turn("-s s -f p/.", &script, 0).await;
    assert_eq!(user.changed("s").await, ["a", "tool/own.log", "tracked.log"]);
    user.assert_patch_applies("s", "p").await;

    let noise = "mkdir -p __pycache__ env nothing; touch new.log __pycache__/a.pyc env/pyvenv.cfg";
    user.turn("-s s", noise, 0).await;
    assert_eq!(user.changed("s").await, ["a", "tool/own.log", "tracked.log"]);
    let named = user.berth("diff s").await.exited(0);
    named
        .said("own files: .git/, __pycache__/, env/, tool/.git/]")
        .said("git ignores: new.log; use --no-ignore, or `berth cp s:new.log .`")
        .said("empty folders: nothing/]");
    assert_eq!(user.changed("s --turn 2 --no-ignore").await, ["new.log"]);
    assert_eq!(user.changed("s tool").await, ["own.log"]);
    for folder in ["absent", "a", "../home", "/tmp"] {
        user.berth(&format!("diff s {folder}")).await.exited(1).said("path: ");
    }
    user.berth("diff s absent").await.exited(1).said(r#"no folder "absent""#);
    user.berth("diff s --turn 3").await.exited(1).said("no such turn");

    user.turn("-s s", "truncate -s 65M large", 0).await;
    let partial = user.berth("diff s").await.exited(7).said("too large: large");
    assert!(partial.stdout.contains("+++ b/a\n"));
}

#[tokio::test]
async fn later_uploads_forks_and_rewinds_each_have_the_original_of_their_time() {
    let model = Model::start(obedient).await;
    let user = User::with_sandbox(&model).await;
    user.sh("mkdir none p; echo 1 >p/first; echo 1 >second");
    user.ok("run -s s hello").await;
    assert_eq!(user.ok("diff s").await, "");
    user.turn("-s s", "echo 1 >made", 0).await;
    user.assert_patch_applies("s", "none").await;
    user.turn("-s s -f p/first", "echo 2 >>first", 0).await;
    user.ok("cp second s:").await;
    assert_eq!(user.changed("s").await, ["first", "made"]);
    user.ok("cp second s:third").await;
    user.ok("exec s 'echo 2 >>third'").await;
    user.sh("cp -r p all; cp second all; cp second all/third");
    user.assert_patch_applies("s", "all").await;
    assert_eq!(user.changed("s --turn 3").await, ["first"]);

    user.ok("sessions fork s early --turn 3").await;
    user.ok("sessions fork s late").await;
    user.ok("sessions rewind s --turn 2").await;
    user.assert_patch_applies("s", "none").await;
    user.ok("sessions delete s").await;
    user.assert_patch_applies("early", "p").await;
    user.assert_patch_applies("late", "all").await;
}

#[tokio::test]
async fn the_original_outlasts_other_checkpoints_and_a_parked_or_archived_session_stays_so() {
    let model = Model::start(obedient).await;
    let postgres = Postgres::start().await;
    for database in [None, Some(postgres.url())] {
        let sandbox = Launch::sandbox().start().await;
        let launch = Launch::orchestrator(&sandbox).model(&model).flag("checkpoints-kept", 1);
        let launch = launch.flag("sweep-interval", "100ms").flag("idle-timeout", "10ms");
        let launch = database.iter().fold(launch, |launch, url| launch.flag("database", url));
        let user = User::of(launch).await;
        user.sh("mkdir p; echo 1 | tee p/a p/b p/c p/d");
        for name in ["a", "b", "c", "d"] {
            let script = if name == "c" { "true".into() } else { format!("echo 2 >>{name}") };
            user.turn(&format!("-s s -f p/{name}"), &script, 0).await;
        }
        let is_parked = async || sandbox.containers().is_empty().then_some(());
        eventually("the sandbox to be parked", is_parked).await;
        // Only the first upload and the latest are kept as they were, and `c` has not changed.
        let diff = user.berth("diff s").await.exited(7).said("to compare with: b;");
        assert_eq!(diff.stdout.matches("\n 1\n+2\n").count(), 2, "{diff:?}");
        assert!(sandbox.containers().is_empty());
        let are_three = async || (snapshots(&sandbox).await.len() == 3).then_some(());
        eventually("the others to be deleted", are_three).await;
        user.ok("sessions archive s").await;
        assert_eq!(user.berth("diff s").await.stdout, diff.stdout);
    }
}

#[tokio::test]
async fn it_needs_no_git_and_shows_a_running_turn_without_leaving_a_snapshot() {
    let (uploading, reading) = (Barrier::new(), Barrier::new());
    let model = Model::replies([
        Reply::bash("! command -v git && echo 2 >>a"),
        Reply::bash("echo 2 >>edited").held(&uploading),
        Reply::text("Done").held(&reading),
    ])
    .await;
    let sandbox = Launch::sandbox().start().await;
    let user = User::of(Launch::orchestrator(&sandbox).model(&model)).await;
    user.write("bare.yaml", "environment_id: bare\nimage: berth-test-busybox\n");
    user.ok("apply bare.yaml").await;
    user.sh("echo 1 | tee a edited unedited");
    let run = user.start("run -s s -e bare -f a Go");
    uploading.arrived().await;
    assert_eq!(user.changed("s").await, ["a"]);
    user.ok("cp edited s:").await;
    user.ok("cp unedited s:").await;
    uploading.release();
    reading.arrived().await;
    // No checkpoint is taken during a turn, so none has `edited` as it was sent.
    let diff = user.berth("diff s").await.exited(7).said("to compare with: edited;");
    assert!(diff.stdout.ends_with("@@ -1 +1,2 @@\n 1\n+2\n"), "{diff:?}");
    let is_one = async || (snapshots(&sandbox).await.len() == 1).then_some(());
    eventually("the temporary snapshots to go", is_one).await;
    reading.release();
    run.finish().await.exited(0);
}
