//! A throwaway PostgreSQL server on loopback.

use std::{
    fs,
    os::unix::{fs::chown, process::CommandExt},
    path::{Path, PathBuf},
    process::Command,
};

use nix::unistd::geteuid;
use tempfile::TempDir;

use super::{Port, Process, Signal, programs::isolated, run, tool};

/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65_534;

pub struct Postgres {
    server: Process,
    port: Port,
    directory: TempDir,
}

impl Postgres {
    pub async fn start() -> Self {
        let (port, directory) = (Port::reserve(), TempDir::new().expect("a temporary directory"));
        if geteuid().is_root() {
            chown(&directory, Some(NOBODY), Some(NOBODY)).expect("root may give files away");
        }
        let settings = ["--username=berth", "--auth=trust", "--encoding=UTF8", "--no-sync"];
        run(program("initdb", directory.path()).args(settings));
        // Without fsync, commits still survive a crash of the server. Only a crash of the machine
        // would lose them.
        fs::write(directory.path().join("postgresql.auto.conf"), "fsync = off\n")
            .expect("the directory is ours");
        let server = Process::spawn(&mut server(&port, directory.path()));
        let mut postgres = Self { server, port, directory };
        postgres.wait_until_ready().await;
        postgres
    }

    /// Starts a server that syncs each commit to disk, as in production.
    pub async fn start_durable() -> Self {
        let mut postgres = Self::start().await;
        postgres.query("ALTER SYSTEM SET fsync = on");
        postgres.restart().await;
        assert_eq!(postgres.query("SHOW fsync"), "on");
        postgres
    }

    pub fn url(&self) -> String {
        format!("postgres://berth@{}/postgres", self.port.address())
    }

    pub fn address(&self) -> std::net::SocketAddr {
        self.port.address()
    }

    /// Stops the server as a crash would, with no checkpoint and no notice to its clients.
    pub fn stop(&mut self) {
        if self.server.exit_status().is_none() {
            self.server.signal(Signal::SIGQUIT);
            while self.server.exit_status().is_none() {
                std::thread::sleep(std::time::Duration::from_millis(5));
            }
        }
    }

    pub async fn restart(&mut self) {
        self.stop();
        self.server.replace(&mut server(&self.port, self.directory.path()));
        self.wait_until_ready().await;
    }

    /// Runs a statement with `psql`, and returns its rows.
    pub fn query(&self, sql: &str) -> String {
        run(isolated(path_of("psql")).args([&self.url(), "-XAtc", sql]))
    }

    async fn wait_until_ready(&mut self) {
        let mut ask = isolated(path_of("pg_isready"));
        ask.args(["--quiet", "--dbname", &self.url()]);
        self.server.wait_until(async || ask.status().is_ok_and(|status| status.success())).await;
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.stop();
    }
}

fn server(port: &Port, directory: &Path) -> Command {
    let mut server = program("postgres", directory);
    server.args(["-h", "127.0.0.1", "-p", &port.number().to_string(), "-k", ""]);
    server
}

fn program(name: &str, directory: &Path) -> Command {
    let mut command = isolated(path_of(name));
    command.arg("-D").arg(directory).current_dir(directory);
    if geteuid().is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    command
}

/// Debian keeps these programs off the `PATH`, in a directory for each version.
fn path_of(name: &str) -> PathBuf {
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let programs = versions.map(|version| version.path().join("bin"));
    let newest = programs.filter(|programs| programs.join("initdb").is_file()).max();
    newest.map_or_else(|| tool(name), |programs| programs.join(name))
}
