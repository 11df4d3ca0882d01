//! The guest: PID 1 of every sandbox. It runs the user's commands, Python cells and file operations
//! for the sandbox service, which it talks to over stdin and stdout.
//!
//! One thread does everything but file work, so state lives in `RefCell`s. The user may be root, and
//! still must not reach the connection or end the guest. [`privileges`] does most of that, and two
//! rules do the rest:
//!
//! - No signal may have a handler that ends the guest.
//! - Any path that root can replace may lead to `/proc/self/fd/1`, which is the connection. So it
//!   is opened only by `files::open`, by [`scratch`], or to create a new file.

mod account;
mod blocking;
mod calls;
mod container;
mod environment;
mod execution;
mod files;
mod interpreter;
mod limits;
mod ports;
mod privileges;
mod process;
mod project;
mod proxy;
mod scratch;
mod set_up;
mod terminal;

use std::cell::Cell;
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::time::Duration;
use std::{fs, io};

use berth_wire::{Connection, MAX_PAYLOAD, SET_UP_ARGUMENT, Stream, greeting};
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::stat::{Mode, umask};
use tokio::io::BufReader;
use tokio::net::unix::pipe;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::{LocalSet, spawn_local};

/// How many file operations run at once. Any more are queued.
const FILE_THREADS: usize = 32;
const OPEN_FILES: u64 = 65_536;

/// Everything that outlives a connection.
pub struct Guest {
    boot_id: String,
    environment: environment::Environment,
    children: process::Children,
    /// `/dev/null`, opened before the user could replace it.
    null: fs::File,
    executions: execution::Executions,
    interpreters: interpreter::Interpreters,
    limits: limits::Limits,
    proxy: proxy::Proxy,
    routes: proxy::Routes,
    terminals: terminal::Terminals,
    /// The service may be restarted with another setting while the guest runs.
    refuse_root: Cell<bool>,
}

fn main() -> ExitCode {
    if std::process::id() != 1 {
        eprintln!("berth-guest runs only as PID 1 of a container, started by berth-sandbox");
        return ExitCode::FAILURE;
    }
    let is_set_up = std::env::args_os().nth(1).is_some_and(|argument| argument == SET_UP_ARGUMENT);
    let Err(error) = if is_set_up { set_up::run() } else { run() };
    eprintln!("berth-guest: {error}");
    ExitCode::FAILURE
}

fn run() -> io::Result<std::convert::Infallible> {
    // Docker 29 starts a container with 1,024, which the guest alone can use up.
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, soft.max(OPEN_FILES).min(hard), hard)?;
    umask(Mode::from_bits_truncate(0o022));
    privileges::protect()?;
    scratch::prepare()?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(FILE_THREADS)
        .on_thread_start(privileges::become_user_on_this_thread)
        .thread_keep_alive(Duration::MAX)
        .build()?;

    let guest: &Guest = Box::leak(Box::new(Guest {
        boot_id: new_boot_id()?,
        environment: Default::default(),
        children: Default::default(),
        null: fs::File::options().read(true).write(true).open("/dev/null")?,
        executions: Default::default(),
        interpreters: Default::default(),
        limits: limits::Limits::open(),
        proxy: Default::default(),
        routes: Default::default(),
        terminals: Default::default(),
        refuse_root: Default::default(),
    }));
    let ended = LocalSet::new().block_on(&runtime, async {
        spawn_local(guest.children.reap(signal(SignalKind::child())?));
        spawn_local(limits::watch(guest));
        spawn_local(serve(move |stream| drop(spawn_local(calls::answer(guest, stream))))).await?
    });
    runtime.shutdown_background();
    ended
}

/// Serves one connection after another.
async fn serve(accept: impl Fn(Stream) + Copy) -> io::Result<std::convert::Infallible> {
    let input = pipe::Receiver::from_owned_fd(io::stdin().as_fd().try_clone_to_owned()?)?;
    let mut output = pipe::Sender::from_owned_fd(io::stdout().as_fd().try_clone_to_owned()?)?;
    // A pipe that holds a whole frame makes uploads cheaper for the container engine. The kernel
    // may refuse.
    let _ = fcntl(&input, FcntlArg::F_SETPIPE_SZ(MAX_PAYLOAD as i32));
    let mut input = BufReader::new(input);
    loop {
        greeting::answer(&mut input, &mut output, greeting::VERSION).await?;
        let connection = Connection::new();
        connection.run(&mut input, &mut output, Some(accept)).await;
        connection.close();
    }
}

fn new_boot_id() -> io::Result<String> {
    let mut random = [0; 16];
    io::Read::read_exact(&mut fs::File::open("/dev/urandom")?, &mut random)?;
    Ok(format!("{:032x}", u128::from_le_bytes(random)))
}
