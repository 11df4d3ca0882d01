//! Blocks a command at a known point inside its container, whatever happens to the services.

use std::process::Command;

use berth_tests::{Service, docker, eventually};

/// Adds a line to the file `runs`, waits for [`Gate::open`], then prints `through`.
pub const GATE: &str = "echo x >> runs; \
    sh -c 'echo $$ > /tmp/waiting; until rm /tmp/open 2> /dev/null; do sleep 0.05; done'; \
    echo through";

pub struct Gate {
    pub container: String,
}

impl Gate {
    /// Waits until one of the node's containers is running [`GATE`].
    pub async fn reached(node: &Service) -> Self {
        eventually("a command to reach the gate", async || {
            node.containers().into_iter().map(|container| Self { container }).find(Self::is_waiting)
        })
        .await
    }

    pub fn is_waiting(&self) -> bool {
        let probe = "test -s /tmp/waiting && test -d /proc/$(cat /tmp/waiting)";
        let probed = Command::new("docker").args(self.exec(probe)).output();
        probed.unwrap().status.success()
    }

    pub fn open(&self) {
        docker(&self.exec("rm /tmp/waiting; touch /tmp/open"));
    }

    /// How often the command has been started.
    pub fn runs(&self) -> usize {
        docker(&self.exec("cat /workspace/runs")).lines().count()
    }

    fn exec<'a>(&'a self, script: &'a str) -> [&'a str; 6] {
        ["exec", "--user=1000", &self.container, "sh", "-c", script]
    }
}
