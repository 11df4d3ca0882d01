//! Tests the two ways in which work comes home: `berth diff` and `--output`.

mod diff;
mod output;

use berth_tests::{isolated, run};

use super::User;

const GIT: &str = "git -c user.name=Test -c user.email=test@example.test";

impl User {
    /// Runs a script in the user's folder.
    fn sh(&self, script: &str) -> String {
        run(isolated("sh").args(["-ec", script]).current_dir(&self.home)).trim().into()
    }

    /// Has the agent run `script`, in a turn that ends with `code`. Returns what the user is told.
    async fn turn(&self, flags: &str, script: &str, code: i32) -> super::Finished {
        let task = format!("$ {script}");
        let line = format!("run {flags} {}", shlex::try_quote(&task).unwrap());
        self.berth(&line).await.exited(code)
    }
}
