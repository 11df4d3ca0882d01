//! Tests `berth shell`, in a real terminal that tmux provides.

use std::process::Command;

use berth_tests::model::Model;
use berth_tests::{Proxy, binary, eventually, isolated, run, tool};
use tempfile::TempDir;

use super::{User, obedient};

/// A tmux server of the test's own, with one window that runs a local shell.
struct Tmux(TempDir);

impl Tmux {
    fn start(server_url: &str) -> Self {
        let tmux = Self(TempDir::new().unwrap());
        let mut start = tmux.command();
        start.env("BERTH_SERVER", server_url).env("BERTH", binary("berth"));
        run(start.args(["-f", "/dev/null", "new-session", "-d", "-x", "100", "-y", "30", "sh"]));
        tmux
    }

    fn command(&self) -> Command {
        let mut command = isolated(tool("tmux"));
        command.arg("-S").arg(self.0.path().join("socket"));
        command
    }

    /// Each is text, or the name of a key.
    fn types(&self, keys: &[&str]) {
        run(self.command().arg("send-keys").args(keys));
    }

    fn screen(&self) -> String {
        run(self.command().args(["capture-pane", "-p", "-e"]))
    }

    async fn shows(&self, text: &str) {
        let what = format!("the screen to show {text:?}");
        eventually(&what, async || self.screen().contains(text).then_some(())).await;
    }
}

impl Drop for Tmux {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("---- the screen ----\n{}", self.screen());
        }
        drop(self.command().arg("kill-server").output());
    }
}

#[tokio::test]
async fn an_editor_survives_the_death_of_both_services_and_saves_its_file() {
    let model = Model::start(obedient).await;
    let mut user = User::with_sandbox(&model).await;
    user.write("busybox.yaml", "environment_id: vi\nimage: berth-test-busybox\n");
    user.ok("apply busybox.yaml").await;
    user.ok("run --environment vi -s s hello").await;
    let tmux = Tmux::start(&user.server.url());
    let restored = "[ $(stty -g) = $before ] && echo restored $code";
    tmux.types(&[&format!("before=$(stty -g); $BERTH shell s; code=$?; {restored}"), "Enter"]);
    tmux.shows("/workspace").await;
    tmux.types(&[r"printf '\033[31m%s\033[0m\n' $(stty size)", "Enter"]);
    tmux.shows("\x1b[31m30").await;
    run(tmux.command().args(["resize-window", "-x", "90", "-y", "20"]));
    tmux.types(&["until stty size | grep '20 9.'; do sleep 0.1; done; vi notes", "Enter"]);
    tmux.shows("- notes 1/1").await;
    tmux.types(&["ibefore,"]);
    tmux.shows("before,").await;

    user.server.kill();
    user.sandbox().kill();
    tmux.types(&[" during,"]);
    user.sandbox().restart().await;
    user.server.restart().await;
    tmux.shows("before, during,").await;
    // One at a time, and in good order.
    assert!(user.sandbox().terminate().await.success());
    tmux.types(&[" af"]);
    user.sandbox().restart().await;
    tmux.shows("before, during, af").await;
    assert!(user.server.terminate().await.success());
    user.server.restart().await;
    tmux.types(&["ter", "Escape"]);
    tmux.shows("before, during, after").await;
    tmux.shows("- notes [Modified]").await;
    tmux.types(&[":wq", "Enter", "exit 5", "Enter"]);
    tmux.shows("restored 5").await;
    assert_eq!(user.ok("exec s cat notes").await, "before, during, after\n");
}

#[tokio::test]
async fn a_person_returns_to_a_shell_and_a_script_gets_its_own() {
    let model = Model::start(obedient).await;
    let user = User::with_sandbox(&model).await;
    user.ok("run -s s hello").await;
    let network = Proxy::to(user.server.address()).await;
    let tmux = Tmux::start(&format!("http://{}", network.address()));
    tmux.types(&["$BERTH shell s", "Enter"]);
    tmux.shows("/workspace").await;
    network.cut();
    tmux.shows("reconnecting").await;
    tmux.types(&["echo kept $((n += 1))", "Enter"]);
    network.repair();
    tmux.shows("kept 1").await;
    tmux.types(&["~."]);
    tmux.shows("[detached;").await;

    let mut script = user.start("shell s");
    script.types("echo own ${n-shell}; (exit 3)\n");
    assert!(script.finish().await.exited(3).stdout.contains("own shell\r\n"));
    let output = user.ok("shell s seq 300000").await;
    assert!(output.lines().eq((1..=300_000).map(|number| number.to_string())));

    tmux.types(&["clear; $BERTH shell s; echo left $?", "Enter"]);
    tmux.shows("kept 1").await;
    tmux.types(&["echo kept $((n += 1))", "Enter"]);
    tmux.shows("kept 2").await;
    let listed = user.ok("shell s --list").await;
    let [_, row] = Vec::from_iter(listed.lines())[..] else { panic!("{listed}") };
    let name = row.split(' ').next().unwrap();
    user.berth(&format!("shell --name {name} s ls")).await.exited(125).said("is running");
    user.ok(&format!("shell s --close {name}")).await;
    tmux.shows("left 137").await;
    user.berth("shell nobody").await.exited(125).said("no session");
}
