//! `berth up`: runs both services on this machine, with their data in one folder.
//!
//! Each service is a child process, which stops when its standard input closes. So neither outlives
//! this process, however it ends. A service that dies is started again. Stopping with a signal also
//! parks the sandboxes. After a crash they keep running, and their commands are picked up again.

mod child;
mod data;
mod model;
mod sandboxes;

use std::io::{IsTerminal, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::time::Duration;
use std::{env, io};

use anyhow::{Context, Result, ensure};
use berth_shared::config::ConfigFile;
use berth_shared::server::BrowserArgs;
use tokio::process::Command;
use tokio::signal::unix::{SignalKind, signal};

use self::child::Child;
use self::data::DataDir;
use self::sandboxes::Sandboxes;

const DEFAULT_IMAGE: &str = "berth-base";
const PARK_TIMEOUT: Duration = Duration::from_secs(60);

/// Variables that the sandbox service must not inherit. The others configure it as usual.
const NOT_FOR_THE_SANDBOX_SERVICE: [&str; 7] = [
    // Both services read these, and here they are meant for the orchestrator.
    "BERTH_CONFIG",
    "BERTH_INSECURE",
    "BERTH_MONITOR_LISTEN",
    "BERTH_TLS_CERT",
    "BERTH_TLS_CLIENT_CA",
    "BERTH_TLS_KEY",
    // Two data folders with one instance name would remove each other's containers.
    "BERTH_INSTANCE",
];

#[derive(clap::Args)]
pub struct Args {
    /// Where to serve the API; port 0 picks a free one
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:7420")]
    listen: SocketAddr,
    /// Where sessions, checkpoints and logs are kept [default: $XDG_DATA_HOME/berth, or ~/.local/share/berth]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// The model for agents that name none [default: one that the API keys in the environment allow]
    #[arg(long, value_name = "PROVIDER/MODEL")]
    model: Option<String>,
    /// Open the sandbox service to your own calls, at this loopback address and with no token
    #[arg(long, value_name = "IP:PORT")]
    sandbox_listen: Option<SocketAddr>,
    #[command(flatten)]
    browsers: BrowserArgs,
}

pub async fn run(args: Args, file: &ConfigFile) -> Result<()> {
    let model = model::choose(args.model.as_deref(), file)?;
    let berth = env::current_exe().context("cannot find this program's own file")?;
    let berth_sandbox = find_sandbox_program(&berth)?;
    let data = DataDir::open(args.data_dir.clone())?;
    let logs = (data.log("berth").await?, data.log("berth-sandbox").await?);
    // Find this out before an image takes minutes to build.
    check_free("--listen", args.listen)?;
    args.sandbox_listen.map(|address| check_free("--sandbox-listen", address)).transpose()?;
    prepare_image(&berth_sandbox).await?;

    let stop = stop_signal().context("cannot catch signals")?;
    // The sandbox service has no keys, so without a token it would be a way around them.
    let token = match args.sandbox_listen {
        Some(_) => String::new(),
        None => uuid::Uuid::new_v4().simple().to_string(),
    };
    let mut command = Command::new(berth_sandbox);
    for name in NOT_FOR_THE_SANDBOX_SERVICE {
        command.env_remove(name);
    }
    command.env("BERTH_DATA_DIR", data.sandbox_dir()).env("BERTH_TOKEN", &token);
    let listen = args.sandbox_listen.unwrap_or((Ipv4Addr::LOCALHOST, 0).into());
    let mut sandbox = Child::start("berth-sandbox", command, listen, logs.1).await?;

    let served = async {
        let sandboxes = Sandboxes::connect(sandbox.url(), &token).await?;
        let mut command = Command::new(&berth);
        command.envs(file.path().map(|path| ("BERTH_CONFIG", path)));
        command.env("BERTH_DATABASE", data.database_url()).env("BERTH_MODEL", &model);
        command.env("BERTH_SANDBOX", sandbox.url()).env("BERTH_SANDBOX_TOKEN", &token);
        command.env("BERTH_ALLOW_ORIGIN", args.browsers.allow_origin.join(","));
        command.env("BERTH_SERVER_NAME", args.browsers.server_name.join(","));
        let mut orchestrator = Child::start("berth", command, args.listen, logs.0).await?;
        say(&welcome(orchestrator.url(), &model, &data, &berth));

        let supervised = supervise(stop, &mut orchestrator, &mut sandbox).await;
        say("Stopping.");
        orchestrator.stop().await;
        supervised?;
        let parked = tokio::time::timeout(PARK_TIMEOUT, sandboxes.park_all()).await;
        parked.unwrap_or_else(|elapsed| Err(elapsed.into())).context("some sandboxes still run")
    };
    let served = served.await;
    sandbox.stop().await;
    served.map(|()| say("Stopped. The next `berth up` has every session."))
}

/// Starts a service again whenever it dies, until `stop` completes.
async fn supervise(
    stop: impl Future<Output = ()>,
    orchestrator: &mut Child,
    sandbox: &mut Child,
) -> Result<()> {
    tokio::pin!(stop);
    loop {
        tokio::select! {
            biased;
            () = &mut stop => return Ok(()),
            status = orchestrator.exited() => restart(orchestrator, status?).await?,
            status = sandbox.exited() => restart(sandbox, status?).await?,
        }
    }
}

async fn restart(child: &mut Child, status: ExitStatus) -> Result<()> {
    child.restart().await?;
    say(&format!("{} stopped ({status}) and was started again.", child.name()));
    Ok(())
}

/// Completes at the first signal to stop. At the second this process exits, and leaves the services
/// to finish stopping by themselves.
fn stop_signal() -> io::Result<impl Future<Output = ()> + use<>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    // With no terminal, as under `nohup`, a hangup keeps the meaning that it was given.
    let hangup =
        if io::stdout().is_terminal() { SignalKind::hangup() } else { SignalKind::terminate() };
    let mut hangup = signal(hangup)?;
    let (requested, stop) = tokio::sync::oneshot::channel();
    tokio::spawn(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
        let _ = requested.send(());
        // A closing terminal can send several hangups, so only Ctrl-C counts twice.
        interrupt.recv().await;
        std::process::exit(130);
    });
    Ok(async { drop(stop.await) })
}

/// Prefers the one beside `berth`, which is of the same version.
fn find_sandbox_program(berth: &Path) -> Result<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let on_path = env::split_paths(&path).filter(|folder| folder.is_absolute());
    let folders = berth.parent().map(PathBuf::from).into_iter().chain(on_path);
    folders.map(|folder| folder.join("berth-sandbox")).find(|file| file.is_file()).with_context(
        || {
            format!(
                "there is no berth-sandbox beside {} or on the PATH; install both programs, \
             with `cargo install --locked --path sandbox-svc` in a checkout",
                berth.display()
            )
        },
    )
}

fn check_free(flag: &str, address: SocketAddr) -> Result<()> {
    TcpListener::bind(address).map(drop).with_context(|| {
        format!("cannot listen on {address}; stop what uses it, or choose another with {flag}")
    })
}

/// Builds the default image if it is missing or stale. The sandbox service pulls any other.
async fn prepare_image(berth_sandbox: &Path) -> Result<()> {
    let image = env::var("BERTH_IMAGE").unwrap_or_default();
    if !["", DEFAULT_IMAGE].contains(&image.trim()) {
        return Ok(());
    }
    let mut build = Command::new(berth_sandbox);
    build.args(["build-image", "--if-stale", "--tag", DEFAULT_IMAGE]).env_remove("BERTH_CONFIG");
    let status = build.stdin(Stdio::null()).status().await;
    let status = status.with_context(|| format!("cannot run {}", berth_sandbox.display()))?;
    ensure!(status.success(), "cannot prepare the image {DEFAULT_IMAGE}, for the reason above");
    Ok(())
}

fn welcome(url: &str, model: &str, data: &DataDir, berth: &Path) -> String {
    let is_on_path = env::args_os().next().is_some_and(|typed| typed == "berth");
    let path = berth.to_string_lossy();
    let berth =
        if is_on_path { "berth".into() } else { shlex::try_quote(&path).unwrap_or_default() };
    let server = match url {
        "http://127.0.0.1:7420" => String::new(),
        url => format!("  export BERTH_SERVER={}\n", shlex::try_quote(url).unwrap_or_default()),
    };
    format!(
        "Berth is up at {url}, with the model {model}.\n\
         Its data and logs are in {data}.\n\n\
         In another terminal:\n{server}  \
         {berth} run \"What is the 1000th prime?\"\n  \
         {berth} run --file . --network packages \"Run the tests and fix what fails.\"\n  \
         {berth} sessions list\n\n\
         Ctrl-C stops it. Sessions and their files are kept.",
        data = data.path().display(),
    )
}

/// Prints a line. The terminal may be gone, which must not keep the services from stopping.
fn say(text: &str) {
    let _ = writeln!(io::stdout(), "{text}");
}
