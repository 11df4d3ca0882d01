//! `berth shell`: a terminal in a session's sandbox.

mod keyboard;
mod remote;
mod screen;

use anyhow::{Result, bail};
use berth_api::sandbox::v1::Terminal;
use berth_api::v1::{AttachTerminalRequest, CloseTerminalRequest, ListTerminalsRequest};
use berth_shared::id::ClientId;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use self::keyboard::Typed;
use self::remote::Remote;
use self::screen::Screen;
use crate::client::{Client, Connection, pages};
use crate::{exit, view};

/// Starts the names that this command chooses.
const UNNAMED: &str = "shell-";

#[derive(clap::Args)]
#[command(after_help = "To leave the terminal running, press Enter and then type ~.")]
pub struct Shell {
    /// Attach to the terminal with this name, or start it
    #[arg(long, value_name = "NAME")]
    name: Option<String>,
    /// List the terminals that are running
    #[arg(long, conflicts_with_all = ["name", "command"])]
    list: bool,
    /// Kill a terminal and everything that was started from it
    #[arg(long, value_name = "NAME", conflicts_with_all = ["name", "list", "command"])]
    close: Option<String>,
    /// The session
    session: String,
    /// What to run in place of a shell: one argument of shell text, or a program and its arguments
    #[arg(trailing_var_arg = true)]
    command: Vec<String>,
    #[command(flatten)]
    connection: Connection,
}

impl Shell {
    pub async fn run(self) -> Result<u8> {
        let Self { name, list, close, session: session_id, command, connection } = self;
        let client = connection.open()?;
        if list {
            let columns = ["NAME", "STARTED", "CLIENTS", "COMMAND"];
            view::print_list(&terminals(&client, &session_id).await?, false, columns, |it| {
                let [started, clients] = [view::time(it.start_time), it.attachments.to_string()];
                [it.terminal_id.clone(), started, clients, it.command.clone()]
            })?;
            return Ok(exit::SUCCESS);
        }
        if let Some(terminal_id) = close {
            let request = CloseTerminalRequest { session_id, terminal_id };
            client.call(async || client.workspace().close_terminal(request.clone()).await).await?;
            return Ok(exit::SUCCESS);
        }

        let command = match &command[..] {
            [text] => text.clone(),
            words => shlex::try_join(words.iter().map(String::as_str))?,
        };
        let running = terminals(&client, &session_id).await?;
        let terminal_id = choose(name, &command, running)?;
        let request = AttachTerminalRequest {
            session_id,
            terminal_id,
            command,
            term: std::env::var("TERM").unwrap_or_default(),
            writer_id: ClientId::generate().into(),
            ..Default::default()
        };
        attach(&client, request).await
    }
}

async fn terminals(client: &Client, session_id: &str) -> Result<Vec<Terminal>> {
    let terminals = pages(usize::MAX, async |page_token| {
        let request =
            ListTerminalsRequest { session_id: session_id.into(), page_size: 0, page_token };
        let page = client.call(async || client.workspace().list_terminals(request.clone()).await);
        page.await.map(|page| (page.terminals, page.next_page_token))
    });
    Ok(terminals.await?)
}

/// With no name, a person returns to the latest shell that was left running, or gets a new one. A
/// script always gets a new one, since its input could go to a program that it does not expect.
fn choose(name: Option<String>, command: &str, running: Vec<Terminal>) -> Result<String> {
    if let Some(name) = name {
        if !command.is_empty() && running.iter().any(|it| it.terminal_id == name) {
            bail!("the terminal {name} is running; attach with no command, or choose another name");
        }
        return Ok(name);
    }
    let left = running.into_iter().filter(|it| {
        it.terminal_id.starts_with(UNNAMED) && it.command.is_empty() && it.attachments == 0
    });
    match left.max_by_key(|it| it.start_time.map(|time| (time.seconds, time.nanos))) {
        Some(Terminal { terminal_id, .. }) if command.is_empty() && screen::is_interactive() => {
            view::note(format!("[returning to {terminal_id}; --name starts another terminal]"));
            Ok(terminal_id)
        }
        _ => {
            let unique = String::from(ClientId::generate());
            Ok(format!("{UNNAMED}{}", &unique[unique.len().saturating_sub(8)..]))
        }
    }
}

/// Returns the program's exit code. The local terminal is restored however this ends.
async fn attach(client: &Client, request: AttachTerminalRequest) -> Result<u8> {
    let AttachTerminalRequest { session_id, terminal_id, .. } = &request;
    let left = format!("[detached; return with `berth shell --name {terminal_id} {session_id}`]");
    let stopped = stop_signal()?;
    let mut resized = signal(SignalKind::window_change())?;
    let size = watch::Sender::new(screen::size());
    let follow_size = async {
        while resized.recv().await.is_some() {
            size.send_replace(screen::size());
        }
        std::future::pending().await
    };
    let typed = watch::Sender::new(Typed::default());
    let mut screen = Screen::open()?;
    let remote = Remote { client, request, typed: &typed, size: &size, screen: &mut screen };
    let code = tokio::select! {
        exited = remote.run() => {
            screen.flush().await?;
            return Ok(u8::try_from(exited?).unwrap_or(exit::EXEC_FAILED));
        }
        detached = keyboard::read(&typed) => detached.map(|()| exit::SUCCESS)?,
        code = stopped => code,
        never = follow_size => never,
    };
    drop(screen);
    let (_, unsent) = typed.borrow().since(0);
    if !unsent.is_empty() {
        view::note(format!(
            "\n[the last {} bytes that you typed may not have arrived]",
            unsent.len()
        ));
    }
    view::note(format!("\n{left}"));
    Ok(code)
}

/// Catches the signals that would end this program with the terminal still raw. Gives the exit code
/// that a shell reports for the first.
fn stop_signal() -> Result<impl Future<Output = u8>> {
    let kinds = [
        SignalKind::hangup(),
        SignalKind::interrupt(),
        SignalKind::quit(),
        SignalKind::terminate(),
    ];
    let mut waits = Vec::new();
    for kind in kinds {
        let mut signals = signal(kind)?;
        waits.push(Box::pin(async move {
            signals.recv().await;
            128 + kind.as_raw_value() as u8
        }));
    }
    Ok(async { futures::future::select_all(waits).await.0 })
}
