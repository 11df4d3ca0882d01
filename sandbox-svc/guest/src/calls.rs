//! Routes each of the service's calls to the module that does the work.

use berth_archive::Report;
use berth_tree::Owner;
use berth_wire::message::{Boot, Call, Cause, Execute, Fault, Job, Packed, Request, Settings};
use berth_wire::{Sender, Stream};
use prost::Message;
use tokio::sync::Semaphore;

use crate::blocking::{Reader, Writer, as_user};
use crate::container::Container;
use crate::execution::{Execution, Kind};
use crate::process::{background, one_shot};
use crate::{FILE_THREADS, Guest, container, files, interpreter, limits, ports, terminal};

/// A transfer occupies its thread for as long as its client takes, so this limit leaves some
/// threads for other calls.
static TRANSFERS: Semaphore = Semaphore::const_new(FILE_THREADS * 3 / 4);

pub async fn answer(guest: &'static Guest, stream: Stream) {
    let sender = stream.sender.clone();
    if let Err(fault) = route(guest, stream).await {
        sender.fail(&fault);
    }
}

async fn route(guest: &'static Guest, mut stream: Stream) -> Result<(), Fault> {
    let Request { call } = stream.receiver.receive().await?;
    let old = "this sandbox was started by an older Berth; it is upgraded when it is parked, as an idle session's is";
    let to = &stream.sender.clone();
    let executions = &guest.executions;
    match call.ok_or_else(|| Fault::new(Cause::Unsupported, old))? {
        Call::Configure(settings) => reply(to, configure(guest, settings).await?).await,
        Call::Ping(()) => reply(to, ()).await,
        _ if container::prepared().is_none() => {
            Err(Fault::new(Cause::Unready, "the guest has not been configured"))
        }
        Call::OpenTree(()) => open_tree(stream),
        Call::AcceptProxyConnection(()) => guest.proxy.tunnel_next_connection(stream).await,
        Call::KillAll(()) => reply(to, limits::kill_all(guest).await?).await,
        Call::StopWriters(()) => {
            limits::stop_writers(guest);
            reply(to, ()).await
        }

        Call::Execute(request) => execute(guest, request, to).await,
        Call::Cancel(id) => reply(to, executions.cancel(&id).await?).await,
        Call::Condense(it) => reply(to, executions.find(&it.id)?.condense(it.since)).await,
        Call::ListProcesses(page) => reply_list(to, executions.processes(&page)).await,
        Call::Signal(signal) => reply(to, background::signal(guest, &signal)?).await,
        Call::WriteInput(input) => tokio::select! {
            written = background::write_input(guest, input) => reply(to, written?).await,
            () = to.abandoned() => Ok(()),
        },

        Call::AttachTerminal(request) => terminal::attach(guest, request, stream).await,
        Call::ListTerminals(page) => reply_list(to, guest.terminals.list(&page)).await,
        Call::CloseTerminal(id) => reply(to, guest.terminals.close(&id).await?).await,
        Call::ForwardPort(port) => {
            ports::forward(&guest.routes.own_addresses(), port, stream).await
        }
        Call::ListPorts(page) => {
            reply_list(to, ports::list(&guest.routes.own_addresses(), &page).await?).await
        }

        Call::Read(request) => reply(to, as_user(move || files::read(&request)).await?).await,
        Call::Stat(path) => reply(to, as_user(move || files::stat(path.as_ref())).await?).await,
        Call::List(request) => reply_list(to, as_user(move || files::list(&request)).await?).await,
        Call::Move(request) => reply(to, as_user(move || files::rename(&request)).await?).await,
        Call::Remove(request) => reply(to, as_user(move || files::remove(&request)).await?).await,
        Call::Glob(search) => {
            reply_list(to, as_user(move || files::glob(&search, &stream.sender)).await?).await
        }
        Call::Grep(search) => {
            reply_list(to, as_user(move || files::grep(&search, &stream.sender)).await?).await
        }
        Call::ReadProjectFiles(search) => {
            reply_list(to, crate::project::read(guest, search).await?).await
        }
        Call::Upload(transfer) => {
            let _thread = TRANSFERS.acquire().await;
            let content = Reader::new(stream.receiver);
            reply(to, as_user(move || files::upload(&transfer, content)).await?).await
        }
        Call::Download(transfer) => {
            let _thread = TRANSFERS.acquire().await;
            let content = Writer::new(stream.sender);
            let report = as_user(move || files::download(&transfer, content)).await?;
            end_download(to, &report).await
        }
    }
}

async fn end_download(to: &Sender, report: &Report) -> Result<(), Fault> {
    let warnings = report.warnings();
    if !warnings.is_empty() {
        to.send_bytes(&[]).await?;
        let failure = report.failure().unwrap_or_default();
        to.send(&Packed { warnings: warnings.join("\0"), failure }).await?;
    }
    Ok(to.finish().await?)
}

async fn reply(to: &Sender, message: impl Message) -> Result<(), Fault> {
    Ok(to.send(&message).await?)
}

async fn reply_list(to: &Sender, items: Vec<impl Message>) -> Result<(), Fault> {
    for item in items {
        to.send(&item).await?;
    }
    Ok(to.finish().await?)
}

async fn configure(guest: &'static Guest, settings: Settings) -> Result<Boot, Fault> {
    if container::prepared().is_none() {
        container::prepare(&settings)?;
        // Start one thread now, so that file operations still work when the user has reached the
        // process limit.
        tokio::task::spawn_blocking(|| ());
    }
    guest.refuse_root.set(settings.refuse_root);
    if settings.proxy {
        guest.proxy.listen().await?;
    }
    let routed = settings.interception.as_ref().map(|it| it.hosts.clone());
    guest.routes.set(routed.unwrap_or_default()).await;
    if settings.restarted {
        guest.interpreters.had_earlier_boot.set(true);
    }
    if guest.environment.configure(settings) {
        tokio::task::spawn_local(interpreter::prepare_default_shell(guest));
    }
    let layout = Some(container::get().layout.clone());
    Ok(Boot {
        id: guest.boot_id.clone(),
        takes_secrets: true,
        takes_cwd: true,
        takes_tty: true,
        layout,
    })
}

async fn execute(guest: &'static Guest, request: Execute, to: &Sender) -> Result<(), Fault> {
    let Execute { id, job, timeout_ms, follow, answer, peek } = request;
    let starts_process = matches!(job, Some(Job::Process(_)));
    let is_owner = job.is_some();
    let execution = match job {
        None => guest.executions.find(&id)?,
        Some(job) => {
            if matches!(job, Job::Command(_) | Job::Cell(_) | Job::Process(_) | Job::OneShot(_)) {
                guest.environment.check_secrets()?;
            }
            guest.executions.start(&id, Kind::of(&job), timeout_ms, |execution| async move {
                execution.finish(run(guest, &execution, job).await);
            })?
        }
    };
    if let Some(answer) = answer {
        execution.answer(answer);
    }
    tokio::select! {
        biased;
        sent = async {
            if starts_process {
                reply(to, execution.started_process().await?).await
            } else {
                execution.report(follow, peek, is_owner, to).await
            }
        } => sent,
        () = to.abandoned() => Ok(()),
    }
}

async fn run(guest: &Guest, execution: &Execution, job: Job) -> crate::execution::WorkResult {
    if !matches!(job, Job::OneShot(_)) {
        container::user().check_allowed(guest.refuse_root.get())?;
    }
    match job {
        Job::Command(program) | Job::Cell(program) => {
            interpreter::run(guest, execution, program).await
        }
        Job::Process(program) => background::run(guest, execution, program).await,
        Job::OneShot(command) => one_shot::run(guest, execution, command).await,
        Job::Input(input) => background::queue_input(guest, input),
        Job::Write(request) => as_user(move || files::write(&request)).await,
        Job::Add(request) => as_user(move || files::add(&request)).await,
        Job::Edit(request) => as_user(move || files::edit(&request)).await,
    }
}

/// Snapshots need root, so this uses its own thread rather than one with the user's permissions.
fn open_tree(stream: Stream) -> Result<(), Fault> {
    let input = Reader::new(stream.receiver);
    let mut output = Writer::new(stream.sender);
    let Container { layer, user, .. } = container::get();
    let owner = Owner { uid: user.uid, gid: user.gid };
    // This fails only when the service has disconnected, so there is nobody to report it to.
    let serve =
        move || berth_tree::serve(layer, owner, input, &mut output).and_then(|()| output.finish());
    let thread = std::thread::Builder::new().spawn(serve);
    thread.map(drop).map_err(|error| Fault::io("cannot start a thread", &error))
}
